# On any port, a server that greets as FTP does gets its raw bytes handed to wire.zeek.
signature spillway-ftp-greeting {
  ip-proto == tcp
  payload /(120|220)[ \r\-]/
  tcp-state responder
  event Spillway::FTP::greeting_seen
  enable "stream_event"
}
