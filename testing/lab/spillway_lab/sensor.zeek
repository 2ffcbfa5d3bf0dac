##! The lab loads these settings into Zeek with every policy.

@load base/misc/version

# From 8.1 on, a Zeek that zeekctl has not started has no cluster backend.
@if ( Version::number >= 80100 )
@load frameworks/cluster/backend/broker
@endif

redef LogAscii::use_json = T;
redef Log::flush_interval = 0.1sec;
