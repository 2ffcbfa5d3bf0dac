##! Finish checking the policies while Zeek parses. Load this after all of them,
##! as in ``zeek -a local.zeek spillway/check``. zeekctl does the same by itself.

@load ./policy/check

const spillway_checked = Spillway::check_policies();
