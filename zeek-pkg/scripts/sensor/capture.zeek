##! Shortens af_packet's block timeout, so that a quiet sensor sees its packets sooner.

# af_packet buffers packets until a block is full or the timeout has passed. The default timeout
# is longer than all the rest of Spillway's reaction. A busy sensor fills its blocks sooner
# anyway. If the site has set another timeout, it is kept.
@ifdef ( AF_Packet::block_timeout )
@if ( AF_Packet::block_timeout == 10msec )
redef AF_Packet::block_timeout = 1msec;
@endif
@endif
