##! Runs a test's next step at each connection to 203.0.113.2, whose port is the step's number.

global step: event(number: count) &is_used;

event connection_established(c: connection)
	{
	if ( c$id$resp_h == 203.0.113.2 )
		event step(port_to_count(c$id$resp_p));
	}
