##! FTP and GridFTP commands, sorted by what they can do to a transfer.

module Spillway::FTP;

const downloads = set("RETR", "ERET", "GET");
const uploads = set("STOR", "STOU", "APPE", "ESTO", "PUT");
const listings = set("LIST", "NLST", "MLSD", "MLSR");
const active_verbs = set("PORT", "EPRT", "SPOR");
const passive_verbs = set("PASV", "EPSV", "SPAS");
const moving_verbs = set("CWD", "XCWD", "CDUP", "XCUP");
const securing_verbs = set("DCAU", "DCSC", "PROT");

# These cannot make a path mean another file. Whatever is not listed here might:
# RNTO, SITE SYMLINKTO and SITE CHROOT, and any that we have never heard of.
const harmless_verbs = set("ABOR", "ACCT", "ALLO", "AUTH", "CKSM", "CLNT", "CSID", "DELE", "FEAT",
                           "HASH", "HELP", "HOST", "LANG", "MDTM", "MFMT", "MKD", "MLSC", "MLST",
                           "MODE", "NOOP", "OPTS", "PASS", "PBSZ", "PRET", "PWD", "QUIT", "REST",
                           "RMD", "RNFR", "SBUF", "SCKS", "SIZE", "STAT", "STRU", "SYST", "TREV",
                           "TYPE", "USER", "XMKD", "XPWD", "XRMD") |
    active_verbs | passive_verbs | moving_verbs | securing_verbs | downloads | uploads | listings;
const harmless_site = /^(HELP|CLIENTINFO|TASKID|VERSION|WHOAMI|CHMOD|CHGRP|UTIME|UMASK|IDLE|RDEL|TRNC)( |$)/i |
    /^(SYMLINKFROM|STORATTR|[A-Z]*BUF(SIZE|SIZ|SZ)?)( |$)/i;

function is_transfer(verb: string): bool
	{
	return verb in downloads || verb in uploads || verb in listings;
	}

function is_harmless(verb: string, arg: string): bool
	{
	return verb in harmless_verbs || ( verb == "SITE" && harmless_site in arg );
	}
