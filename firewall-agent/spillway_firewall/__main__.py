from spillway_firewall.cli import main

main(prog_name="spillway-firewall")
