# @TEST-DOC: The users condition matches only the account that the server has accepted.
# @TEST-EXEC: decide alice %INPUT >>decisions
# @TEST-EXEC: decide bob %INPUT >>decisions
# @TEST-EXEC: decide bob-claims-to-be-alice %INPUT >>decisions
# @TEST-EXEC: btest-diff decisions

@load hosts

redef Spillway::policies += {
	["alice"] = Spillway::Policy($local_nets=campus, $remote_nets=partner, $users=set("alice")),
};

# @TEST-START-FILE alice
login C alice
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /a
# @TEST-END-FILE

# @TEST-START-FILE bob
login C bob
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /a
# @TEST-END-FILE

# @TEST-START-FILE bob-claims-to-be-alice
login C bob
> USER alice
< 530 Cannot change user
> PASS x
< 230 Already logged in
> PORT 198,51,100,20,195,80
< 200 OK
> RETR /a
# @TEST-END-FILE
