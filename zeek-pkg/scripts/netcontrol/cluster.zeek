##! Asks the workers about the connection that a NetControl rule names, before the manager
##! decides on the rule. In a cluster, only a worker knows the connection.

@load ../cluster
@load ./main

module Spillway;

# The rules that wait for the workers, by id, each with the workers' answers so far.
global rule_facts: table[string] of RuleFacts;

event rule_facts_reported(rule_id: string, facts: RuleFacts)
	{
	if ( rule_id !in rule_facts )
		return;

	local known = rule_facts[rule_id];
	known$control = known$control || facts$control;
	known$framing$plain = known$framing$plain || facts$framing$plain;

	if ( facts$framing$encapsulation != "" )
		known$framing$encapsulation = facts$framing$encapsulation;
	}

event rule_facts_requested(rule_id: string, id: conn_id, poll: string)
	{
	Cluster::publish(Cluster::manager_topic, rule_facts_reported, rule_id, facts_of(id));
	answer_poll(poll);
	}

hook decide_rule_now(plugin: NetControl::PluginState, r: NetControl::Rule, id: conn_id)
	{
	if ( |live_workers()| == 0 || |rule_facts| >= max_shunts )
		return;

	rule_facts[r$id] = RuleFacts();

	local poll = start_poll(function [plugin, r](complete: bool)
		{
		local fault = request_for_rule(plugin, r, rule_facts[r$id]);
		delete rule_facts[r$id];

		if ( fault != "" )
			event NetControl::rule_error(r, plugin, fault);
		});

	Cluster::publish(Cluster::worker_topic, rule_facts_requested, r$id, id, poll);
	break;
	}
