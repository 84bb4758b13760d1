from extproc.cli.commands import main

main(prog_name="prefixroute")
