##! Watches the lists' files on the manager, through Zeek's input framework.
##!
##! This reads each file whole, several times a second. The framework's REREAD mode compares
##! times in whole seconds, so it can miss the end of a write and keep half a file for good.

@load base/frameworks/input
@load ./files

module Spillway;

export {
	## How often the manager reads the lists' files. A change counts once two readings in
	## a row agree.
	const list_interval = 0.2sec &redef;

	## The most bytes in one list's file.
	const max_list_bytes = 32000000 &redef;
}

# The default is 1,024 bytes, and each chunk costs an event.
@if ( InputBinary::chunk_size == 1024 )
redef InputBinary::chunk_size = 1048576;
@endif

type Chunk: record {
	data: string;
};

# The result of one reading: the file's text, or the reason why there is none.
type Reading: record {
	text: string &default="";
	fault: string &default="";
};

type Reader: record {
	path: string;
	# This is called once for each new result that two readings agree on.
	take: function(reading: Reading);
	stream_open: bool &default=F;
	chunks: vector of string &default=vector();
	last: Reading &optional;
	# The last reading has been taken up, or reported as bad.
	handled: bool &default=F;
};

# The readers, by the names of their input streams.
global readers: table[string] of Reader;

# Runs once a file has been read, or has failed, for the first time.
global list_tried: hook(stream: string);

global read_list: event(stream: string);

# Zeek logs an error at each attempt to open a file that it may not read.
const interval_after_error = 5sec;

function handle_reading(f: ListFile, reading: Reading)
	{
	local fault = reading$fault != "" ? reading$fault : take_text(f, reading$text);

	if ( fault != "" )
		report_bad_list(f$list$source, fault, f$version > 0 ? "The last good list stays in force" :
		                "Until it is mended, its policies grant nothing, and withhold all that they might");
	else if ( f$version > 1 )
		Reporter::info(fmt("Spillway has read the list %s again; entries: %d", f$list$source, |f$entries|));
	}

function finish_reading(stream: string, reading: Reading, pause: interval &default=list_interval)
	{
	local r = readers[stream];
	local first = ! r?$last;
	local steady = first || ( reading$text == r$last$text && reading$fault == r$last$fault );
	r$last = reading;

	if ( steady && ! r$handled )
		r$take(reading);

	r$handled = steady;

	if ( first )
		hook list_tried(stream);

	if ( ! reading_traces() )
		schedule pause { read_list(stream) };
	}

event chunk_read(description: Input::EventDescription, kind: Input::Event, data: string)
	{
	readers[description$name]$chunks += data;
	}

event reading_failed(description: Input::EventDescription, message: string, level: Reporter::Level)
	{
	if ( level != Reporter::ERROR || ! readers[description$name]$stream_open )
		return;

	# Zeek removes the stream of a reader that has failed.
	readers[description$name]$stream_open = F;
	finish_reading(description$name, Reading($fault="Zeek cannot open it"), interval_after_error);
	}

event Input::end_of_data(name: string, source: string)
	{
	if ( name in readers )
		finish_reading(name, Reading($text=join_string_vec(readers[name]$chunks, "")));
	}

event read_list(stream: string)
	{
	if ( zeek_is_terminating() )
		return;

	local r = readers[stream];
	local path = r$path;
	local size = file_size(path);
	r$chunks = vector();

	if ( size < 0 )
		finish_reading(stream, Reading($fault="there is no such file, or Zeek may not see it"));
	else if ( size > max_list_bytes )
		finish_reading(stream, Reading($fault=fmt("it has more than %d bytes (Spillway::max_list_bytes)", max_list_bytes)));
	else if ( ! r$stream_open || ! Input::force_update(stream) )
		{
		r$stream_open = Input::add_event(Input::EventDescription($source=path, $name=stream,
		    $reader=Input::READER_BINARY, $mode=Input::MANUAL, $fields=Chunk, $want_record=F, $ev=chunk_read,
		    $error_ev=reading_failed));

		if ( ! r$stream_open )
			finish_reading(stream, Reading($fault="Zeek cannot open it"), interval_after_error);
		}
	}

# Begins to follow a file. Call this on the manager, from zeek_init with a priority of 10 or more.
function watch_file(id: string, path: string, take: function(reading: Reading))
	{
	readers["spillway-" + id] = Reader($path=path, $take=take);
	event read_list("spillway-" + id);

	if ( "/installed-scripts-do-not-touch/" in path )
		report_bad_list(path, "it is zeekctl's copy, which changes only at a deploy",
		                "Name the file by its own absolute path, and not by @DIR");
	}

function watch_list(f: ListFile)
	{
	watch_file(f$id, f$list$source, function [f](reading: Reading) { handle_reading(f, reading); });
	}

event zeek_init() &priority=10
	{
	if ( is_manager() )
		for ( _, f in list_files )
			watch_list(f);
	}
