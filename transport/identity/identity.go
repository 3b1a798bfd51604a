package identity

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/textfile"
)

const maxFileBytes = 1 << 20

// An Identity is what a host presents to its peers, and whom it trusts. Get
// one from [FromKey], [FromKeyFile] or [FromCertFiles]. It is safe for
// concurrent use, and transports may share it.
type Identity struct {
	paths []string // empty if the credentials never change
	parse func(contents [][]byte) (*credentials, error)

	mu       sync.Mutex
	contents [][]byte // what current was parsed from
	current  *credentials
	warned   string // the reload failure that was logged last
}

type credentials struct {
	certificate tls.Certificate
	secret      []byte
	trust       func(chain []*x509.Certificate) error
	bindsNames  bool
	summary     Summary
}

// A Summary describes an identity's credentials, and holds no secret.
type Summary struct {
	// Keys has the fingerprints of the cluster keys that are trusted, of which the first is
	// presented. It is empty for an identity from certificates.
	Keys []string
	// Expires is when the host's certificate or one of its intermediates expires, and
	// AuthorityExpires when the authority that signed them does. Both are zero for cluster keys.
	Expires, AuthorityExpires time.Time
}

// Summary describes the credentials that a handshake would use now.
func (id *Identity) Summary() Summary {
	s := id.load(nil).summary
	s.Keys = slices.Clone(s.Keys)
	return s
}

func fromFiles(parse func([][]byte) (*credentials, error), paths ...string) (*Identity, error) {
	id := &Identity{paths: paths, parse: parse}
	if err := id.reload(); err != nil {
		return nil, err
	}
	return id, nil
}

// reload compares contents, because two quick edits can leave a file with the
// same size and time.
func (id *Identity) reload() error {
	contents := make([][]byte, len(id.paths))
	for i, path := range id.paths {
		text, err := textfile.Read(path, maxFileBytes)
		if err != nil {
			return err
		}
		contents[i] = []byte(text)
	}
	if slices.EqualFunc(contents, id.contents, bytes.Equal) {
		return nil
	}
	parsed, err := id.parse(contents)
	if err != nil {
		return err
	}
	id.contents, id.current = contents, parsed
	return nil
}

// load returns the newest good credentials. With a logger, it reports each
// failure to reload once.
func (id *Identity) load(log *slog.Logger) *credentials {
	id.mu.Lock()
	defer id.mu.Unlock()
	if err := id.reload(); err == nil {
		id.warned = ""
	} else if log != nil && err.Error() != id.warned {
		id.warned = err.Error()
		log.Warn("cannot reload credentials; keeping the last good ones", "error", err)
	}
	return id.current
}

// TLSConfig returns a new configuration for mutual TLS 1.3 that serves both to
// dial and to listen, and follows changes to the identity's files. Failures to
// reload them go to log, unless it is nil. It is for authors of transports.
func (id *Identity) TLSConfig(log *slog.Logger) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			return &id.load(log).certificate, nil
		},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return &id.load(log).certificate, nil
		},
		// The built-in checks want fixed roots and tie a certificate to an
		// address. VerifyConnection replaces them on both sides.
		InsecureSkipVerify:     true,
		ClientAuth:             tls.RequireAnyClientCert,
		VerifyConnection:       id.Verify,
		SessionTicketsDisabled: true,
	}
}

// Verify returns an error unless the peer of a TLS connection is trusted now.
func (id *Identity) Verify(state tls.ConnectionState) error {
	return id.load(nil).verify(state)
}

// VerifyName is like Verify, and also requires that the peer is entitled to a
// host name. A cluster key entitles it to any.
func (id *Identity) VerifyName(state tls.ConnectionState, name string) error {
	c := id.load(nil)
	if err := c.verify(state); err != nil || !c.bindsNames {
		return err
	}
	if err := state.PeerCertificates[0].VerifyHostname(name); err != nil {
		return fmt.Errorf("the peer may not call itself %q: %w", name, err)
	}
	return nil
}

func (c *credentials) verify(state tls.ConnectionState) error {
	if len(state.PeerCertificates) == 0 {
		return errors.New("the peer presented no certificate")
	}
	return c.trust(state.PeerCertificates)
}

// Secret derives a secret from the identity's private key and a label. It is
// the same after a restart, and reveals neither the key nor other labels' secrets.
func (id *Identity) Secret(label string) [32]byte {
	return derive(id.load(nil).secret, "secret "+label)
}

func derive(key []byte, label string) [32]byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte("raft-host " + label))
	return [32]byte(mac.Sum(nil))
}
