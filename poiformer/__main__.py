from poiformer.cli.main import main

main()
