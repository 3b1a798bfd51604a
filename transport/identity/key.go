package identity

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/rafthost/raft-host/internal/base/textfile"
	"github.com/rafthost/raft-host/internal/base/vfs"
)

const (
	keyBytes = 32
	// keySubject marks a certificate as derived from a cluster key. It only
	// improves messages: trust rests on the public key.
	keySubject = "raft-host cluster key"
)

// GenerateKey returns a new cluster key as a line of text: 64 hexadecimal
// digits and a newline. Keys can be concatenated to make a key file.
func GenerateKey() []byte {
	key := make([]byte, keyBytes)
	rand.Read(key)
	return append(hex.AppendEncode(nil, key), '\n')
}

// CreateKeyFile writes a new cluster key to a file that only its owner can
// read. If the file exists it is left alone, and the error matches fs.ErrExist.
func CreateKeyFile(path string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(GenerateKey())
	if err = errors.Join(err, f.Sync(), f.Close(), vfs.OS.SyncDir(filepath.Dir(path))); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}

// FromKey returns the identity of the cluster keys in text, one a line. The
// host presents the first and trusts them all. Blank lines, and everything
// from a # to the end of its line, are ignored.
func FromKey(text []byte) (*Identity, error) {
	c, err := keyCredentials(textfile.Clean(text))
	if err != nil {
		return nil, fmt.Errorf("cluster key: %w", err)
	}
	return &Identity{current: c}, nil
}

// FromKeyFile is like [FromKey] for the contents of a file, and follows
// changes to it.
//
// To rotate the key with no downtime, finish each step on every host before
// the next: append the new key, move it to the top, remove the old one.
func FromKeyFile(path string) (*Identity, error) {
	return fromFiles(func(contents [][]byte) (*credentials, error) {
		c, err := keyCredentials(contents[0])
		if err != nil {
			return nil, fmt.Errorf("key file %s: %w", path, err)
		}
		return c, nil
	}, path)
}

// parseKeys never quotes the text in an error, since it may be nearly a key.
func parseKeys(text []byte) ([][]byte, error) {
	var keys [][]byte
	for i, line := range bytes.Split(text, []byte("\n")) {
		line, _, _ = bytes.Cut(line, []byte("#"))
		// Files that were concatenated have a byte order mark in the middle.
		if line = bytes.TrimSpace(bytes.TrimPrefix(line, []byte("\uFEFF"))); len(line) == 0 {
			continue
		}
		key, err := hex.AppendDecode(nil, line)
		if err != nil || len(key) != keyBytes {
			return nil, fmt.Errorf("line %d is not a key of %d hexadecimal digits", i+1, 2*keyBytes)
		}
		keys = append(keys, key)
	}
	if len(keys) == 0 {
		return nil, errors.New("no key found")
	}
	return keys, nil
}

// keyCredentials turns each key into an Ed25519 pair. TLS proves that a peer
// holds the private half, so comparing public halves is the whole check, and
// no clock is involved.
func keyCredentials(text []byte) (*credentials, error) {
	keys, err := parseKeys(text)
	if err != nil {
		return nil, err
	}
	trusted := make([]ed25519.PublicKey, len(keys))
	var summary Summary
	for i, key := range keys {
		trusted[i] = signingKey(key).Public().(ed25519.PublicKey)
		summary.Keys = append(summary.Keys, fingerprint(trusted[i]))
	}
	template := &x509.Certificate{
		Subject:  pkix.Name{CommonName: keySubject},
		NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC),
	}
	private := signingKey(keys[0])
	der, err := x509.CreateCertificate(rand.Reader, template, template, trusted[0], private)
	if err != nil {
		return nil, err
	}
	return &credentials{
		certificate: tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private},
		secret:      keys[0],
		summary:     summary,
		trust:       func(chain []*x509.Certificate) error { return trustKey(trusted, chain[0]) },
	}, nil
}

func signingKey(key []byte) ed25519.PrivateKey {
	seed := derive(key, "tls ed25519")
	return ed25519.NewKeyFromSeed(seed[:])
}

func trustKey(trusted []ed25519.PublicKey, leaf *x509.Certificate) error {
	public, ok := leaf.PublicKey.(ed25519.PublicKey)
	if !ok || leaf.Subject.CommonName != keySubject {
		return errors.New("the peer presented a certificate of its own, but this host uses a cluster key")
	}
	var ours []string
	for _, key := range trusted {
		if key.Equal(public) {
			return nil
		}
		ours = append(ours, fingerprint(key))
	}
	return fmt.Errorf("the peer has another cluster key: its fingerprint is %s, and this host trusts %s",
		fingerprint(public), strings.Join(ours, ", "))
}

func fingerprint(key ed25519.PublicKey) string {
	sum := sha256.Sum256(key)
	return hex.EncodeToString(sum[:4])
}
