##! Takes over the shunts that an earlier Zeek left in the switch, as it does at a deploy.
##!
##! Each request carries the facts that justified it, and the controller keeps them. A new
##! manager lists its shunts once it has read its policies' lists, and judges those facts again.

@load ../policy/ready
@load ./main

module Spillway;

# What a policy may need to know of a transfer, apart from the shunt's own match. The path and the
# user are left out, since they do not hold once the control channel is no longer followed.
type Facts: record {
	uid: string;
	policy: string;
	action: Action;
	triggers: set[Trigger];
	sender: addr &optional;
	size: count &default=0;
	tls: TLS &default=TLS();
	tag: Tag &optional;
	service: bool &default=F;
};

# Runs for each shunt that has been taken over. If its facts are lost, *t* has no trigger.
global shunt_adopted: hook(s: Shunt, t: Transfer);

const own_id = /S[0-9A-Za-z]{6,}/;
const actions_by_word = table(["bypass"] = BYPASS, ["whitelist"] = WHITELIST, ["block"] = BLOCK);

# The position in the controller's list, and how many shunts of the current page have arrived.
global listing_after = "";
global listing_received = 0;
# This is set from the moment at which the policies are ready until the last page has arrived.
global may_list = F;

function encode_facts(t: Transfer, policy: string, action: Action): string
	{
	local facts = Facts($uid=t$uid, $policy=policy, $action=action, $triggers=t$triggers, $size=t$size, $tls=t$tls,
	                    $service=t$service);

	if ( t?$tag )
		facts$tag = t$tag;

	if ( t?$sender )
		facts$sender = t$sender;

	return to_json(facts);
	}

function ask_for_page()
	{
	listing_received = 0;

	if ( may_list && controller_reachable() )
		Spillway::Bridge::list(listing_after);
	}

event policy_ready()
	{
	may_list = T;
	ask_for_page();
	}

event Spillway::Bridge::hello_v1(session: string, early_bypass: bool, max_lifetime: double) &priority=-5
	{
	ask_for_page();
	}

event Spillway::Bridge::listed_v1(session: string, sent: count, after: string)
	{
	if ( ! Spillway::Bridge::is_current(session) )
		return;

	# If one of the page's events was lost, the same page is asked for again.
	if ( listing_received == sent )
		{
		listing_after = after;
		may_list = after != "";
		}

	ask_for_page();
	}

function transfer_from(m: Match, facts: Facts): Transfer
	{
	local t = Transfer($uid=facts$uid, $orig_h=m$orig_h, $resp_h=m$resp_h, $resp_p=m$resp_p,
	                   $triggers=facts$triggers, $size=facts$size, $tls=facts$tls, $service=facts$service);

	if ( facts?$tag )
		t$tag = facts$tag;

	if ( m?$orig_p )
		t$orig_p = m$orig_p;

	if ( m?$vlan )
		t$vlan = m$vlan;

	if ( facts?$sender )
		t$sender = facts$sender;

	return t;
	}

event Spillway::Bridge::live_v1(id: string, action: string, mirror: bool, proto: string, orig_h: string,
                                orig_p: count, resp_h: string, resp_p: count, has_vlan: bool, vlan: count,
                                age: double, lifetime: double, policy: string, user: string, path: string,
                                facts: string)
	{
	++listing_received;

	# A script of the site may use Zeek's token too, with ids of its own.
	if ( id in shunts || id != own_id || resp_p == 0 )
		return;

	local parsed = from_json(unescape_URI(facts), Facts);
	local known = parsed$valid ? parsed$v as Facts :
	    Facts($uid=id, $policy=unescape_URI(policy), $action=actions_by_word[action], $triggers=set());
	local transport = proto == "udp" ? udp : tcp;
	local m = Match($proto=transport, $orig_h=to_addr(orig_h), $resp_h=to_addr(resp_h),
	                $resp_p=count_to_port(resp_p, transport));

	if ( orig_p != 0 )
		m$orig_p = count_to_port(orig_p, transport);

	if ( has_vlan )
		m$vlan = vlan;

	local t = transfer_from(m, known);
	local about = row_for(t);
	about$shunt_id = id;
	about$action = action;
	about$policy = known$policy;

	if ( user != "" )
		about$user = unescape_URI(user);

	if ( path != "" )
		about$path = unescape_URI(path);

	local r = ShuntRequest($action=known$action, $match=m, $mirror=mirror, $service=known$service, $policy=known$policy,
	                       $user=unescape_URI(user), $path=unescape_URI(path), $facts=unescape_URI(facts),
	                       $idle_timeout=grants(known$action) ? idle_timeout : 0sec);
	local s = Shunt($id=id, $request=r, $about=about, $requested=network_time() - double_to_interval(age),
	                $deadline=network_time() + double_to_interval(lifetime), $sent=T, $installed=T);
	track_shunt(s);
	hook shunt_adopted(s, t);
	}
