package peerlink_test

import (
	"cmp"
	"crypto/x509"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/net/peerlink"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/transporttest"
)

func newIdentity() *identity.Identity { return must(identity.FromKey(identity.GenerateKey())) }

func TestConformance(t *testing.T) {
	onBoth(t, func(t *testing.T, listen listenFunc) {
		id := newIdentity()
		transporttest.Run(t, func(addr string) (transport.Transport, error) {
			return listen(cmp.Or(addr, "127.0.0.1:0"), id, nil)
		})
	})
}

func TestNamesAndIPv6(t *testing.T) {
	onBoth(t, func(t *testing.T, listen listenFunc) {
		id := newIdentity()
		a, b := listen.node(t, id), listen.node(t, id)
		_, port, _ := net.SplitHostPort(b.Addr())
		connect(t, a, b, "localhost:"+port, transport.Log)
		if _, err := a.Dial(t.Context(), "127.0.0.1", transport.Log); err == nil || !strings.Contains(err.Error(), "missing port") {
			t.Errorf("an address without a port: %v", err)
		}
		six, err := listen("[::1]:0", id, nil)
		if err != nil {
			t.Skipf("no IPv6 loopback: %v", err)
		}
		defer six.Close()
		connect(t, six, six, six.Addr(), transport.Log)
	})
}

func TestWrongKeyIsExplainedOnceOnBothSides(t *testing.T) {
	onBoth(t, func(t *testing.T, listen listenFunc) {
		ours, theirs := identity.GenerateKey(), identity.GenerateKey()
		const refuses, refused = "another cluster key", "does not trust this host"
		for _, c := range []struct{ diallerKeys, diallerSays, listenerSays string }{
			{string(ours), refuses, refused},
			{string(ours) + string(theirs), refused, refuses},
		} {
			a := listen.node(t, must(identity.FromKey([]byte(c.diallerKeys))))
			b := listen.node(t, must(identity.FromKey(theirs)))
			for range 5 {
				wantRefusal(t, a, b, c.diallerSays)
			}
			a.awaitLog(t, c.diallerSays)
			b.awaitLog(t, c.listenerSays)
			if logs := a.logged() + b.logged(); strings.Count(logs, "\n") != 2 {
				t.Errorf("want one line on each side:\n%s", logs)
			}
		}
	})
}

func TestKeyRotationWithoutDowntime(t *testing.T) {
	onBoth(t, func(t *testing.T, listen listenFunc) {
		oldKey, newKey := identity.GenerateKey(), identity.GenerateKey()
		dirs := []dir{dir(t.TempDir()), dir(t.TempDir())}
		idA := must(identity.FromKeyFile(dirs[0].write("key", oldKey)))
		a, b := listen.node(t, idA), listen.node(t, must(identity.FromKeyFile(dirs[1].write("key", oldKey))))
		x, y := connect(t, a, b, b.Addr(), transport.Log)
		retired := listen.node(t, must(identity.FromKey(append(oldKey, newKey...))))
		connect(t, retired, b, b.Addr(), transport.Control)

		for _, keys := range [][][]byte{{oldKey, newKey}, {newKey, oldKey}, {newKey}} {
			for _, d := range dirs {
				d.write("key", keys...)
				pass(t, x, y)
				connect(t, a, b, b.Addr(), transport.Log)
				connect(t, b, a, a.Addr(), transport.Log)
				connect(t, listen.node(t, idA), b, b.Addr(), transport.Log) // always a new handshake
			}
		}
		if logs := a.logged() + b.logged(); logs != "" {
			t.Errorf("the rotation logged:\n%s", logs)
		}
		wantRefusal(t, retired, b, "does not trust this host")

		dirs[1].write("key", newKey[:10])
		connect(t, listen.node(t, idA), b, b.Addr(), transport.Log)
		b.awaitLog(t, "keeping the last good ones")
	})
}

func TestAuthorityBindsNamesAndReloads(t *testing.T) {
	onBoth(t, func(t *testing.T, listen listenFunc) {
		oldCA, newCA := issue(nil, "old"), issue(nil, "new")
		dirA, dirB := dir(t.TempDir()), dir(t.TempDir())
		a := listen.node(t, dirA.certIdentity(oldCA, issue(oldCA, "a")))
		b := listen.node(t, dirB.certIdentity(oldCA, issue(oldCA, "b")))
		x, y := connect(t, a, b, b.Addr(), transport.Control)
		if x.VerifyPeer("b") != nil || y.VerifyPeer("a") != nil || x.VerifyPeer("a") == nil || y.VerifyPeer("c") == nil {
			t.Error("names are not bound to certificates")
		}

		dirA.write("ca", oldCA.pem, newCA.pem)
		intermediate := issue(newCA, "intermediate", func(c *x509.Certificate) { c.IsCA = true })
		renewed := issue(intermediate, "a")
		dirA.write("cert", renewed.pem, intermediate.pem)
		connect(t, a, b, b.Addr(), transport.Bulk) // the key is not replaced yet
		a.awaitLog(t, "keeping the last good ones")
		dirA.write("key", renewed.keyPEM)
		dirB.write("ca", newCA.pem)
		connect(t, a, b, b.Addr(), transport.Control)
		dirA.write("ca", newCA.pem)
		wantRefusal(t, a, b, "unknown authority")
	})
}

func TestUnfitCertificatesAreRefused(t *testing.T) {
	onBoth(t, func(t *testing.T, listen listenFunc) {
		ca := issue(nil, "ca")
		hostWith := func(changes ...func(*x509.Certificate)) *node {
			return listen.node(t, dir(t.TempDir()).certIdentity(ca, issue(ca, "host", changes...)))
		}
		for reason, change := range map[string]func(*x509.Certificate){
			"expired":   func(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Hour) },
			"key usage": func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth} },
		} {
			good := hostWith()
			wantRefusal(t, hostWith(change), good, "does not trust this host")
			good.awaitLog(t, reason)
		}
		wantRefusal(t, hostWith(), listen.node(t, newIdentity()), "the peer uses a cluster key")
		wantRefusal(t, listen.node(t, newIdentity()), hostWith(), "this host uses a cluster key")
	})
}

func TestPendingTCPHandshakesAreBounded(t *testing.T) {
	b := listenFunc(listenTCP).node(t, newIdentity())
	for range peerlink.MaxHandshakes + 1 {
		idle := must(net.Dial("tcp", b.Addr()))
		t.Cleanup(func() { idle.Close() })
	}
	b.awaitLog(t, peerlink.ErrBusy.Error())
}

func BenchmarkTransports(b *testing.B) {
	for _, kind := range []struct {
		name   string
		listen listenFunc
	}{{"quic", listenQUIC}, {"tcp", listenTCP}} {
		id := newIdentity()
		from, to := kind.listen.node(b, id), kind.listen.node(b, id)
		b.Run(kind.name+"/stream", func(b *testing.B) {
			x, y := connect(b, from, to, to.Addr(), transport.Log)
			defer x.Close()
			go func() { _, _ = io.Copy(io.Discard, y) }()
			frame := make([]byte, 64<<10)
			b.SetBytes(int64(len(frame)))
			for b.Loop() {
				must(x.Write(frame))
			}
		})
		b.Run(kind.name+"/round-trip", func(b *testing.B) {
			x, y := connect(b, from, to, to.Addr(), transport.Control)
			defer x.Close()
			go func() { _, _ = io.Copy(y, y) }()
			frame := make([]byte, 64)
			for b.Loop() {
				must(x.Write(frame))
				must(io.ReadFull(x, frame))
			}
		})
	}
}
