##! Loads the package and its optional NetControl plugin.

@load base/frameworks/cluster
@load ../__load__
@load ./main

@if ( Cluster::is_enabled() )
@load ./cluster
@endif
