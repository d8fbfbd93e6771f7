"""How the host reaches the network: the [network] settings, for everything that sbx sends or starts."""
