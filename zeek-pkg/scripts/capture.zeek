##! Have a quiet sensor see its packets sooner.

# af_packet holds packets until a block is full or this time has passed, which by
# default is longer than all the rest of a reaction. A busy sensor's blocks fill
# sooner anyway. A site's own setting stands.
@ifdef ( AF_Packet::block_timeout )
@if ( AF_Packet::block_timeout == 10msec )
redef AF_Packet::block_timeout = 1msec;
@endif
@endif
