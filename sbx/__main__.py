from sbx.cli.main import main

main()
