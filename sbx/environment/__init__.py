"""What a project needs in its guest: a container, set-up commands and hooks."""
