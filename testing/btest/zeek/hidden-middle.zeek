# @TEST-DOC: A shunted connection gives one conn.log row and no false alarm. The control runs, with no shunt, show the alarms.
# @TEST-EXEC: decide one-gigabyte %INPUT >>decisions
# @TEST-EXEC: decide three-gigabytes %INPUT >>decisions
# @TEST-EXEC: decide receiver-closes-first %INPUT >>decisions
# @TEST-EXEC: decide revoked-after-hours %INPUT >>decisions
# @TEST-EXEC: decide control %INPUT 'Spillway::disabled_policies={"project-x"}' >>decisions
# @TEST-EXEC: decide control-for-gaps %INPUT 'Spillway::disabled_policies={"project-x"}' >>decisions
# @TEST-EXEC: btest-diff decisions

@load misc/capture-loss
@load project-x

redef CaptureLoss::minimum_acks = 0;
redef CaptureLoss::too_much_loss = 0.01;

event Conn::log_conn(rec: Conn::Info)
	{
	if ( rec$id$resp_p == 50000/tcp )
		print fmt("conn: %s, shunted: %s", rec$conn_state, rec?$spillway_shunt);
	}

hook Weird::log_policy(rec: Weird::Info, id: Log::ID, filter: Log::Filter) &priority=-10
	{
	print "weird: " + rec$name;
	}

hook CaptureLoss::log_policy(rec: CaptureLoss::Info, id: Log::ID, filter: Log::Filter) &priority=-10
	{
	if ( rec$gaps > 0 )
		print fmt("capture loss: %d gaps in %d acks", rec$gaps, rec$acks);
	}

event Notice::log_notice(rec: Notice::Info)
	{
	print fmt("notice: %s", rec$note);
	}

# @TEST-START-FILE one-gigabyte
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
D> *3000
unseen D> *1000000000
wait 7200
< 226 Done
close D
wait 1000
# @TEST-END-FILE

# @TEST-START-FILE three-gigabytes
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
D> *3000
unseen D> *3000000000
wait 7200
< 226 Done
close D
wait 1000
# @TEST-END-FILE

# @TEST-START-FILE receiver-closes-first
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
D< *3000
unseen D< *1000000000
wait 7200
< 226 Done
close D
wait 1000
# @TEST-END-FILE

# @TEST-START-FILE revoked-after-hours
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
D> *3000
unseen D> *1000000000
wait 7200
> RETR /data/private/secret
wait 60
D> *3000
close D
wait 1000
# @TEST-END-FILE

# @TEST-START-FILE control
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
D> *3000
unseen D> *3000000000
wait 60
< 226 Done
close D
wait 1000
# @TEST-END-FILE

# @TEST-START-FILE control-for-gaps
login
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /data/genomics/project-x/a
open D 192.0.2.10:41000 198.51.100.20:50000
< 150 Go
D> *3000
unseen D> *1000000000
wait 60
< 226 Done
D> *3000
wait 1000
# @TEST-END-FILE
