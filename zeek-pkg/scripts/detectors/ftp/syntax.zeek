##! The arguments of FTP and GridFTP commands and replies: RFC 959, RFC 2428,
##! GFD.20 and GFD.47. Whatever is not plainly well-formed yields nothing.

@load ../../reports
@load ./verbs

module Spillway::FTP;

type Endpoints: vector of Spillway::Endpoint;

# What a transfer command asks for.
type Request: record {
	download: bool;
	listing: bool &default=F;
	# Unset if the command does not say, or says it in a way that we cannot read.
	path: string &optional;
	# GET and PUT may carry their own PORT or PASV.
	announces: bool &default=F;
	listeners: Endpoints &default=Endpoints();
};

const max_stripes = 64;
const six_numbers = /[0-9]+(,[0-9]+){5}/;
const extended_form = /\|[12]?\|[0-9A-Fa-f:.]*\|[0-9]+\|/;

function small_number(text: string, limit: count): int
	{
	return |text| <= 5 && to_count(text) <= limit ? to_int(text) : -1;
	}

# "192,0,2,1,195,80", "|2|2001:db8::1|50000|", or "|||50000|" for a port on `host`.
function parse_endpoint(text: string, host: addr): Endpoints
	{
	local number: int = -1;

	if ( text == six_numbers )
		{
		local bytes: vector of int;

		for ( _, part in split_string(text, /,/) )
			{
			bytes += small_number(part, 255);

			if ( bytes[-1] < 0 )
				return Endpoints();
			}

		host = to_addr(fmt("%d.%d.%d.%d", bytes[0], bytes[1], bytes[2], bytes[3]));
		number = bytes[4] * 256 + bytes[5];
		}
	else if ( text == extended_form )
		{
		local fields = split_string(text, /\|/);

		if ( fields[2] != "" && ! is_valid_ip(fields[2]) )
			return Endpoints();

		if ( fields[2] != "" )
			host = to_addr(fields[2]);

		number = small_number(fields[3], 65535);
		}

	if ( number <= 0 )
		return Endpoints();

	return Endpoints(Spillway::Endpoint($h=host, $p=count_to_port(int_to_count(number), tcp)));
	}

function parse_each(texts: vector of string, host: addr): Endpoints
	{
	local found = Endpoints();

	for ( _, text in texts )
		{
		local one = parse_endpoint(text, host);

		if ( |one| == 0 || |found| == max_stripes )
			return Endpoints();

		found += one[0];
		}

	return found;
	}

# Without spaces around commas. In two steps, since one would take quadratic time.
function tighten(text: string): string
	{
	return gsub(gsub(text, / +/, " "), / ?, ?/, ",");
	}

# The argument of PORT, EPRT or SPOR.
function parse_active(arg: string, client: addr): Endpoints
	{
	if ( /[^\x20-\x7e]/ in arg )
		return Endpoints();

	arg = tighten(strip(arg));

	# EPRT may choose its own delimiter.
	if ( /^[^0-9|]/ in arg )
		arg = subst_string(arg, arg[0], "|");

	return parse_each(split_string(arg, / +/), client);
	}

# A reply to PASV, EPSV or SPAS. The text around the addresses is free.
function parse_passive(text: string, server: addr): Endpoints
	{
	# The reply to EPSV may choose its own delimiter.
	local extended = match_pattern(text, /\([^0-9A-Za-z |\x00]{3}[0-9]{1,5}[^0-9]\)/);

	if ( extended$matched )
		text = "|||" + extended$str[4:-2] + "|";

	return parse_each(find_all_ordered(tighten(text), six_numbers | extended_form), server);
	}

# The directory in a reply to PWD; "" if there is none.
function parse_quoted(text: string): string
	{
	local quoted = match_pattern(text, /\"([^\"]|\"\")*\"/);
	return quoted$matched ? subst_string(quoted$str[1:-1], "\"\"", "\"") : "";
	}

function parse_size(text: string): count
	{
	local digits = match_pattern(strip(text), /^[0-9]+/);
	return digits$matched && |digits$str| <= 18 ? to_count(digits$str) : 0;
	}

# "path=/a/b;port=192,0,2,1,195,80;"
function parse_get_or_put(request: Request, arg: string, client: addr)
	{
	local paths: vector of string;

	for ( _, parameter in split_string(arg, /;/) )
		{
		local parts = split_string1(parameter, /=/);
		local name = to_lower(strip(parts[0]));

		if ( name == "pasv" || name == "port" )
			request$announces = T;

		if ( name == "port" && |parts| == 2 )
			request$listeners = parse_active(parts[1], client);

		if ( ( name == "path" || name == "file" ) && |parts| == 2 )
			paths += parts[1];
		}

	# Servers differ on whether "%2e" is a dot here, and on which of two paths counts.
	if ( |paths| == 1 && /%(2[eEfF5]|[01][0-9a-fA-F]|7[eEfF]|[89a-fA-F][0-9a-fA-F])/ !in paths[0] )
		request$path = paths[0];
	}

function parse_transfer(verb: string, arg: string, client: addr): Request
	{
	local request = Request($download=verb !in uploads, $listing=verb in listings);

	if ( verb == "GET" || verb == "PUT" )
		parse_get_or_put(request, arg, client);
	else if ( verb == "ERET" || verb == "ESTO" )
		{
		# Other modules than those for part of a file may do anything with their path.
		local part = match_pattern(arg, /^(P +[0-9]+ +[0-9]+|A +[0-9]+|PFT=\"[0-9, ]*\") +/i);

		if ( part$matched )
			request$path = arg[|part$str|:];
		}
	else if ( verb != "STOU" )
		request$path = arg;

	return request;
	}
