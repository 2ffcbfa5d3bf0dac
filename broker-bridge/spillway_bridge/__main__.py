from spillway_bridge.cli import main

main(prog_name="spillway-bridge")
