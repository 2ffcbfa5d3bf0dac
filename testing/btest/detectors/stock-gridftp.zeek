# @TEST-DOC: A connection that stock Zeek calls gridftp-data is recognised, even if its hello is not.
# @TEST-EXEC: decide gsi-tls12-modee-get-dcau %INPUT >>decisions
# @TEST-EXEC: decide gsi-tls12-modee-get-dcau %INPUT GridFTP::size_threshold=12000 >>decisions
# @TEST-EXEC: zeek-cut service <conn.log | grep -c gridftp-data >>decisions
# @TEST-EXEC: btest-diff decisions

@load any-transfer

event connection_established(c: connection)
	{
	c$spillway_ordinary = T;
	}
