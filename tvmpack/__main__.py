from tvmpack.cli import main

main()
