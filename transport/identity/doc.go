// Package identity holds the credentials with which hosts authenticate each
// other over mutual TLS 1.3.
//
// The simplest credential is a cluster key that every host holds: see
// [FromKey] and [FromKeyFile]. Whoever has the key may act as any host. To
// bind each host to its name, use your own certificate authority with
// [FromCertFiles].
//
// Files are read again at each handshake, so a change needs no restart. While
// they are unreadable or invalid, the last good credentials stay in use.
package identity
