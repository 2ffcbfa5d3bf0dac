# This matches an FTP server's greeting on any port, and passes the raw stream to wire.zeek.
signature spillway-ftp-greeting {
  ip-proto == tcp
  payload /(120|220)[ \r\-]/
  tcp-state responder
  event Spillway::FTP::greeting_seen
  enable "stream_event"
}

# These two find a control channel that began before Zeek did, by the first line that Zeek sees.
signature spillway-ftp-command {
  ip-proto == tcp
  payload /(PASV|EPSV|SPAS|PORT|EPRT|SPOR|RETR|STOR|APPE|ERET|ESTO|LIST|NLST|MLS[DT]|X?CWD|CDUP|X?PWD|TYPE|MODE|SIZE|MDTM|ALLO|REST|CKSM|SITE|MKD|DELE|NOOP|STAT|ABOR|OPTS|SBUF|DCAU)[ \r]/i
  eval Spillway::FTP::is_midstream
  event Spillway::FTP::command_seen
  enable "stream_event"
}

signature spillway-ftp-reply {
  ip-proto == tcp
  payload /[1-5][0-5][0-9][ \-]/
  eval Spillway::FTP::is_midstream
  event Spillway::FTP::reply_seen
  enable "stream_event"
}
