from graphcheck.cli import main

main(prog_name="graphcheck")
