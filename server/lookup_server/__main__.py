from lookup_server.cli.main import main

main()
