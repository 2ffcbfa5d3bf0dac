# This matches an FTP server's greeting on any port, and passes the raw stream to wire.zeek.
signature spillway-ftp-greeting {
  ip-proto == tcp
  payload /(120|220)[ \r\-]/
  tcp-state responder
  event Spillway::FTP::greeting_seen
  enable "stream_event"
}
