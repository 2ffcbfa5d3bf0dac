##! Copies the lists that the manager reads from files to the other nodes of a cluster.

@load base/frameworks/cluster
@load ./files

module Spillway;

# A node has just started, or has missed a version of a list.
global lists_wanted: event(node: string);

# The manager has a new version of a list. If *whole* is set, *added* has all its entries.
event list_changed(id: string, version: count, added: set[string], removed: set[string], whole: bool)
	{
	if ( id !in list_files )
		return;

	if ( whole || version == list_files[id]$version + 1 )
		apply_version(list_files[id], version, added, removed, whole);
	else if ( version > list_files[id]$version )
		Cluster::publish(Cluster::manager_topic, lists_wanted, Cluster::node);
	}

hook list_read(f: ListFile, added: set[string], removed: set[string])
	{
	for ( topic in Cluster::broadcast_topics )
		if ( topic != Cluster::manager_topic )
			Cluster::publish(topic, list_changed, f$id, f$version, added, removed, F);
	}

event lists_wanted(node: string)
	{
	local none: set[string];

	for ( id, f in list_files )
		if ( f$version > 0 )
			Cluster::publish(Cluster::node_topic(node), list_changed, id, f$version, table_keys(f$entries), none, T);
	}

event Cluster::node_up(name: string, id: string)
	{
	if ( is_manager() && name in Cluster::nodes )
		event lists_wanted(name);
	}
