from cfe_core.cli import main

main()
