from spillway_sensor.cli import main

main(prog_name="spillway-sensor")
