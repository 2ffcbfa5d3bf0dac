##! Classifies FTP and GridFTP commands, and parses the arguments of commands and replies by
##! RFC 959, RFC 2428, GFD.20 and GFD.47. Text that is not clearly well-formed gives an
##! empty result.

@load ../../reports

module Spillway::FTP;

const downloads = set("RETR", "ERET", "GET");
const uploads = set("STOR", "STOU", "APPE", "ESTO", "PUT");
const listings = set("LIST", "NLST", "MLSD", "MLSR");
const active_verbs = set("PORT", "EPRT", "SPOR");
const passive_verbs = set("PASV", "EPSV", "SPAS");
const directory_verbs = set("CWD", "XCWD", "CDUP", "XCUP");
const securing_verbs = set("DCAU", "DCSC", "PROT");

# These commands cannot make a path mean another file. Any other command might, such as RNTO, SITE
# SYMLINKTO, SITE CHROOT or an unknown one.
const harmless_verbs = set("ABOR", "ACCT", "ALLO", "AUTH", "CKSM", "CLNT", "CSID", "DELE", "FEAT",
                           "HASH", "HELP", "HOST", "LANG", "MDTM", "MFMT", "MKD", "MLSC", "MLST",
                           "MODE", "NOOP", "OPTS", "PASS", "PBSZ", "PRET", "PWD", "QUIT", "REST",
                           "RMD", "RNFR", "SBUF", "SCKS", "SIZE", "STAT", "STRU", "SYST", "TREV",
                           "TYPE", "USER", "XMKD", "XPWD", "XRMD") |
    active_verbs | passive_verbs | directory_verbs | securing_verbs | downloads | uploads | listings;
const harmless_site = /^(HELP|CLIENTINFO|TASKID|VERSION|WHOAMI|CHMOD|CHGRP|UTIME|UMASK|IDLE|RDEL|TRNC)( |$)/i |
    /^(SYMLINKFROM|STORATTR|[A-Z]*BUF(SIZE|SIZ|SZ)?)( |$)/i;

function is_transfer(verb: string): bool
	{
	return verb in downloads || verb in uploads || verb in listings;
	}

function is_harmless(verb: string, arg: string): bool
	{
	return verb in harmless_verbs || ( verb == "SITE" && harmless_site in arg );
	}

type Endpoints: vector of Spillway::Endpoint;

# What a transfer command asks for.
type Request: record {
	download: bool;
	listing: bool &default=F;
	# The path is unset if the command names none, or names it in a form that cannot be read.
	path: string &optional;
	# The command carries its own PORT or PASV, as GET and PUT may.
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

# Parses "192,0,2,1,195,80", "|2|2001:db8::1|50000|", or "|||50000|" for a port on *host*.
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

# Removes the spaces around commas. It takes two steps, because a single pattern would take
# quadratic time.
function strip_around_commas(text: string): string
	{
	return gsub(gsub(text, / +/, " "), / ?, ?/, ",");
	}

# Parses the argument of PORT, EPRT or SPOR.
function parse_active(arg: string, client: addr): Endpoints
	{
	if ( /[^\x20-\x7e]/ in arg )
		return Endpoints();

	arg = strip_around_commas(strip(arg));

	# EPRT may choose its own delimiter.
	if ( /^[^0-9|]/ in arg )
		arg = subst_string(arg, arg[0], "|");

	return parse_each(split_string(arg, / +/), client);
	}

# Parses a reply to PASV, EPSV or SPAS, which may have any text around the addresses.
function parse_passive(text: string, server: addr): Endpoints
	{
	# The reply to EPSV may choose its own delimiter.
	local extended = match_pattern(text, /\([^0-9A-Za-z |\x00]{3}[0-9]{1,5}[^0-9]\)/);

	if ( extended$matched )
		text = "|||" + extended$str[4:-2] + "|";

	return parse_each(find_all_ordered(strip_around_commas(text), six_numbers | extended_form), server);
	}

# Returns the directory in a reply to PWD, or "" if there is none.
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

# Parses an argument such as "path=/a/b;port=192,0,2,1,195,80;" into *request*.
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
		# Only the modules that transfer part of a file are understood. Any other module
		# may do anything with its path.
		local part = match_pattern(arg, /^(P +[0-9]+ +[0-9]+|A +[0-9]+|PFT=\"[0-9, ]*\") +/i);

		if ( part$matched )
			request$path = arg[|part$str|:];
		}
	else if ( verb != "STOU" )
		request$path = arg;

	return request;
	}
