from spillway.cli.main import main

main(prog_name="spillway")
