from graphcheck.cli.main import main

main(prog_name="graphcheck")
