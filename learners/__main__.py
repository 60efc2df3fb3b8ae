from learners.cli.main import main

main()
