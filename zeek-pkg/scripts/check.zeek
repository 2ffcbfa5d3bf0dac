##! Finishes checking the policies while Zeek parses its scripts. Load this file after all
##! policies, as in ``zeek -a local.zeek spillway/check``. The zeekctl plugin runs the same
##! check by itself.

@load ./policy/check

redef Spillway::only_checking = T;

const spillway_checked = Spillway::check_policies();
