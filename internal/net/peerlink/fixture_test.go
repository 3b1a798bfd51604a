package peerlink_test

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
	"github.com/rafthost/raft-host/transport/tcp"
)

type listenFunc func(addr string, id *identity.Identity, log *slog.Logger) (transport.Transport, error)

func listenQUIC(addr string, id *identity.Identity, log *slog.Logger) (transport.Transport, error) {
	return quic.Config{Logger: log}.Listen(addr, id)
}

func listenTCP(addr string, id *identity.Identity, log *slog.Logger) (transport.Transport, error) {
	return tcp.Config{Logger: log}.Listen(addr, id)
}

func onBoth(t *testing.T, test func(*testing.T, listenFunc)) {
	t.Run("quic", func(t *testing.T) { test(t, listenQUIC) })
	t.Run("tcp", func(t *testing.T) { test(t, listenTCP) })
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A node is a transport and its log.
type node struct {
	transport.Transport
	mu  sync.Mutex
	log bytes.Buffer
}

func (listen listenFunc) node(t testing.TB, id *identity.Identity) *node {
	n := &node{}
	n.Transport = must(listen("127.0.0.1:0", id, slog.New(slog.NewTextHandler(n, nil))))
	t.Cleanup(func() { n.Close() })
	return n
}

func (n *node) Write(p []byte) (int, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.log.Write(p)
}

func (n *node) logged() string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.log.String()
}

func (n *node) awaitLog(t *testing.T, text string) {
	t.Helper()
	for deadline := time.Now().Add(10 * time.Second); !strings.Contains(n.logged(), text); {
		if time.Now().After(deadline) {
			t.Fatalf("the log lacks %q:\n%s", text, n.logged())
		}
		time.Sleep(time.Millisecond)
	}
}

func connect(t testing.TB, from, to transport.Transport, addr string, lane transport.Lane) (dialled, accepted transport.Conn) {
	t.Helper()
	dialled, err := from.Dial(t.Context(), addr, lane)
	if err != nil {
		t.Fatal(err)
	}
	accepted = must(to.Accept(t.Context()))
	pass(t, dialled, accepted)
	return dialled, accepted
}

func pass(t testing.TB, from, to transport.Conn) {
	t.Helper()
	got := make([]byte, 2)
	must(from.Write([]byte("hi")))
	if _, err := io.ReadFull(to, got); err != nil || string(got) != "hi" {
		t.Fatalf("read %q, %v", got, err)
	}
}

func wantRefusal(t *testing.T, from, to transport.Transport, reason string) {
	t.Helper()
	if _, err := from.Dial(t.Context(), to.Addr(), transport.Control); err == nil || !strings.Contains(err.Error(), reason) {
		t.Fatalf("dial gave %v, want %q", err, reason)
	}
}

// A dir holds one host's credential files.
type dir string

func (d dir) write(name string, parts ...[]byte) string {
	path := filepath.Join(string(d), name)
	if err := os.WriteFile(path, bytes.Join(parts, nil), 0o600); err != nil {
		panic(err)
	}
	return path
}

type certificate struct {
	parsed      *x509.Certificate
	key         *ecdsa.PrivateKey
	pem, keyPEM []byte
}

// issue makes a host's certificate, or an authority's if there is no parent.
func issue(parent *certificate, name string, changes ...func(*x509.Certificate)) *certificate {
	c := &certificate{
		key: must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)),
		parsed: &x509.Certificate{
			Subject: pkix.Name{CommonName: name}, DNSNames: []string{name},
			NotAfter: time.Now().Add(time.Hour), IsCA: parent == nil, BasicConstraintsValid: true,
		},
	}
	if parent == nil {
		parent = c
	}
	for _, change := range changes {
		change(c.parsed)
	}
	der := must(x509.CreateCertificate(rand.Reader, c.parsed, parent.parsed, c.key.Public(), parent.key))
	c.pem = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	c.keyPEM = pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(c.key))})
	return c
}

func (d dir) certIdentity(ca, own *certificate) *identity.Identity {
	asOnWindows := bytes.ReplaceAll(ca.pem, []byte("\n"), []byte("\r\n"))
	return must(identity.FromCertFiles(d.write("ca", []byte("\uFEFF"), asOnWindows), d.write("cert", own.pem), d.write("key", own.keyPEM)))
}
