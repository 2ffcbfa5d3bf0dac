##! Parses and evaluates weekly time windows, by the wall clock of Zeek's time zone.

module Spillway::Windows;

export {
	## A stretch of the week. It may run over into the next week.
	type Span: record {
		## The start, in seconds from Monday 00:00.
		start: int;
		## The length in seconds.
		length: int;
	};

	## Parses a window such as "Mon-Fri 22:00-06:00", "sat,sun" or "9:00-17:00".
	## Returns its spans, or none if the text is malformed.
	global parse: function(text: string): vector of Span;

	## Returns T if *t* is within one of the spans.
	global is_open: function(spans: vector of Span, t: time): bool;

	## Returns the first time after *t* at which :zeek:see:`Spillway::Windows::is_open`
	## changes, or :zeek:see:`Spillway::Windows::never` if it does not.
	global next_change: function(spans: vector of Span, t: time): time;

	## Returns the time at which a day, written as YYYY-MM-DD, is over. Returns 0 if
	## there is no such day.
	global end_of_day: function(date: string): time;

	## Returns the time that "2031-03-14 03:00" names, or the first from *now* on that
	## "Fri 03:00" or "03:00" names. Returns 0 if the text is malformed.
	global moment: function(text: string, now: time): time;

	## A time that is later than any deadline.
	const never = double_to_time(1e11);
}

const day: int = 86400;
const week: int = 7 * day;
const day_names = vector("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday");
const hours_syntax = /[0-9]{1,2}:[0-9]{2}-[0-9]{1,2}:[0-9]{2}/;

function in_week(seconds: int): int
	{
	return ( seconds % week + week ) % week;
	}

function parse_day(name: string): int
	{
	for ( i, full in day_names )
		if ( |name| >= 3 && ( starts_with(full, name) || name == full + "s" ) )
			return i;

	return -1;
	}

# Returns no days if the text is malformed.
function parse_days(text: string): set[int]
	{
	local days: set[int];
	local none: set[int];

	for ( _, item in split_string(text == "" ? "mon-sun" : text, /[, ]+/) )
		{
		local ends = split_string(item, /-/);
		local first = parse_day(ends[0]);
		local last = parse_day(ends[-1]);

		if ( |ends| > 2 || first < 0 || last < 0 )
			return none;

		while ( first != last )
			{
			add days[first];
			first = ( first + 1 ) % 7;
			}

		add days[last];
		}

	return days;
	}

function parse_clock(text: string): int
	{
	local parts = split_string(text, /:/);
	local seconds = to_int(parts[0]) * 3600 + to_int(parts[1]) * 60;
	return to_int(parts[1]) < 60 && seconds <= day ? seconds : -1;
	}

function parse(text: string): vector of Span
	{
	local spans: vector of Span;
	local start: int = 0;
	local length = day;

	# Word processors turn hyphens into en dashes.
	text = gsub(strip(to_lower(text)), /[ \t]*(-|\xe2\x80\x93)[ \t]*/, "-");
	local words = split_string(text, /[ \t]+/);

	if ( text == "" )
		return spans;

	if ( words[-1] == hours_syntax )
		{
		local ends = split_string(words[-1], /-/);
		start = parse_clock(ends[0]);
		local end = parse_clock(ends[1]);

		if ( start < 0 || end < 0 || start == day || start == end )
			return spans;

		length = end > start ? end - start : end + day - start;
		words = words[:-1];
		}

	for ( d in parse_days(rstrip(join_string_vec(words, " "), ",")) )
		spans += Span($start=d * day + start, $length=length);

	return spans;
	}

# Returns the wall-clock time, in seconds from Monday 00:00.
function wall_clock(t: int): int
	{
	local shown = split_string(strftime("%u %H %M %S", double_to_time(t)), / /);
	return ( to_int(shown[0]) - 1 ) * day + to_int(shown[1]) * 3600 + to_int(shown[2]) * 60 +
	    to_int(shown[3]);
	}

function whole_seconds(t: time): int
	{
	return double_to_int(floor(time_to_double(t)));
	}

function covers(spans: vector of Span, clock: int): bool
	{
	for ( _, span in spans )
		if ( in_week(clock - span$start) < span$length )
			return T;

	return F;
	}

function is_open(spans: vector of Span, t: time): bool
	{
	return covers(spans, wall_clock(whole_seconds(t)));
	}

function has_no_clock_jump(from: int, to: int): bool
	{
	return in_week(wall_clock(from) + to - from) == wall_clock(to);
	}

# Returns the time *seconds* after *t*, or the earlier time at which daylight saving makes the
# wall clock jump.
function advance(t: int, seconds: int): int
	{
	local early = t;
	local late = t + seconds;

	if ( has_no_clock_jump(t, late) )
		return late;

	while ( late - early > 1 )
		{
		local middle = ( early + late ) / 2;

		if ( has_no_clock_jump(t, middle) )
			early = middle;
		else
			late = middle;
		}

	return late;
	}

function next_change(spans: vector of Span, t: time): time
	{
	local now = whole_seconds(t);
	local was_open = is_open(spans, t);

	# The search covers two weeks, since a jump of the clock may skip a whole window once.
	local horizon = now + 2 * week + day;

	# The test of |spans| keeps the variable in use. Zeek 8.0's script compiler overwrites a
	# variable that only an inner `for` still uses.
	while ( |spans| > 0 && now < horizon )
		{
		local clock = wall_clock(now);

		if ( covers(spans, clock) != was_open )
			return double_to_time(now);

		local step = week;

		for ( _, span in spans )
			for ( _, edge in vector(span$start, span$start + span$length) )
				if ( in_week(edge - clock) > 0 && in_week(edge - clock) < step )
					step = in_week(edge - clock);

		now = advance(now, step);
		}

	return never;
	}

function end_of_day(date: string): time
	{
	local invalid = double_to_time(0);

	if ( date != /[2-9][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])/ )
		return invalid;

	# strptime ignores daylight saving, but noon falls on the right day regardless.
	local t = strptime("%Y-%m-%d %H", date + " 12");

	if ( strftime("%Y-%m-%d", t) != date )
		return invalid;

	local clock = wall_clock(whole_seconds(t));
	return next_change(vector(Span($start=clock - clock % day, $length=day)), t);
	}

function moment(text: string, now: time): time
	{
	local words = split_string(strip(text), /[ \t]+/);
	local invalid = double_to_time(0);

	if ( |words| == 0 || |words| > 2 || words[-1] != /[0-9]{1,2}:[0-9]{2}/ || parse_clock(words[-1]) < 0 )
		return invalid;

	local days = parse_days(|words| == 2 ? to_lower(words[0]) : "");
	local end = end_of_day(words[0]);

	if ( end != invalid )
		{
		days = set(wall_clock(whole_seconds(end) - 1) / day);
		now = end - 2days;
		}

	local spans: vector of Span;

	for ( d in days )
		spans += Span($start=d * day + parse_clock(words[-1]), $length=60);

	if ( |spans| == 0 || is_open(spans, now) )
		return |spans| == 0 ? invalid : now;

	return next_change(spans, now);
	}
