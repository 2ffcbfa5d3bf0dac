# @TEST-DOC: Windows are parsed as people write them, and work across midnight, the week's end and daylight saving.
# @TEST-EXEC: TZ=CET-1CEST,M3.5.0,M10.5.0/3 zeek -b %INPUT >output
# @TEST-EXEC: btest-diff output

@load spillway/policy/windows

# Print the next few times at which a window opens or closes.
function follow(window: string, from: double, changes: count)
	{
	local spans = Spillway::Windows::parse(window);
	local t = double_to_time(from);
	print fmt("%s: %s", window, Spillway::Windows::is_open(spans, t) ? "open" : "closed");

	while ( changes > 0 && ( t = Spillway::Windows::next_change(spans, t) ) != Spillway::Windows::never )
		{
		print fmt("  %s %s", Spillway::Windows::is_open(spans, t) ? "opens " : "closes",
		          strftime("%a %F %T %Z", t));
		--changes;
		}
	}

event zeek_init()
	{
	local friday_noon = 1798196400.0;
	local before_spring = 1806170400.0;
	local before_autumn = 1792832400.0;

	follow("Mon-Fri 22:00-06:00", friday_noon, 3);
	follow("sat,sun", friday_noon, 2);
	follow("Friday 2:00-8:00", friday_noon, 2);
	follow(" Tues, THURS,  saturdays, 09:30 - 24:00 ", friday_noon, 3);
	follow("Fri-Mon", friday_noon, 2);
	follow("Sun 23:00-01:00", friday_noon, 2);
	follow("9:00\xe2\x80\x9317:00", friday_noon, 2);
	follow("Mon-Sun", friday_noon, 2);

	follow("Sun 02:00-08:00", before_spring, 2);
	follow("Sun 02:10-02:50", before_spring, 2);
	follow("Sat 22:00-06:00", before_spring, 2);
	follow("Sat 22:00-06:00", before_autumn, 2);
	follow("Sun 02:10-02:50", before_autumn, 4);

	for ( _, bad in vector("", "Fry", "Mo", "Fri 8-9", "Fri 25:00-26:00", "Fri 08:60-09:00", "Fri 08:00",
	                       "08:00-08:00", "Mon-Wed-Fri", "Mon-", "08:00-09:00 Fri", "Fri 2am-8am") )
		print fmt("\"%s\": %d spans", bad, |Spillway::Windows::parse(bad)|);

	for ( _, day in vector("2027-03-28", "2026-10-25", "2028-02-29", "2027-02-29", "31.12.2026") )
		print fmt("%s ends %s", day, strftime("%F %T %Z", Spillway::Windows::end_of_day(day)));
	}
