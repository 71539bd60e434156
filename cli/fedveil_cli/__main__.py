from fedveil_cli.start import main

main()
