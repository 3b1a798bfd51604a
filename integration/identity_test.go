package integration

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/transport/identity"
)

func TestClusterKeyIsRotatedUnderLoad(t *testing.T) {
	t.Parallel()
	harness.EachTransport(t, func(t *testing.T, transport string) {
		dir := t.TempDir()
		giveKeys := func(h *harness.Host, keys ...[]byte) {
			path := filepath.Join(dir, h.Name+".key")
			if err := os.WriteFile(path, slices.Concat(keys...), 0o600); err != nil {
				t.Fatal(err)
			}
			h.SetFlag("--key-file", path)
		}
		oldKey, newKey := identity.GenerateKey(), identity.GenerateKey()
		c := harness.New(t, transport, "--shards", "3")
		for _, name := range []string{"a", "b", "c"} {
			giveKeys(c.Add(name), oldKey)
		}
		c.Found("a", "b", "c")
		kv := c.Client()
		load := harness.StartCounters(t, kv, 8, 2)

		// Hosts a and b run throughout. Open connections outlive their key, so c
		// restarts in the middle of each step, to shake hands with a host that
		// has taken the step and with one that has not.
		a, b, restarted := c.Hosts[0], c.Hosts[1], c.Hosts[2]
		for i, keys := range [][][]byte{{oldKey, newKey}, {newKey, oldKey}, {newKey}} {
			giveKeys(a, keys...)
			restarted.Kill()
			c.Start(restarted)
			awaitBoot(t, restarted, i+2, a, b)
			load.AwaitProgress(2)
			giveKeys(b, keys...)
			giveKeys(restarted, keys...)
		}
		for _, h := range c.Hosts {
			if output := h.Output(); strings.Contains(output, "refused a peer") || strings.Contains(output, "refused by a peer") {
				t.Errorf("host %s logged a refusal", h.Name)
			}
		}

		late := c.Add("d", "--join", a.Peer)
		giveKeys(late, oldKey)
		late.Spawn()
		// The dialler is the first to see a certificate, and so the one to refuse.
		late.AwaitOutput("the peer has another cluster key")
		a.AwaitOutput("the peer does not trust this host's cluster key")
		giveKeys(late, newKey)
		late.AwaitOutput(`"msg":"ready"`)

		load.Stop()
		load.Check(t.Context(), kv)
	})
}

func TestHostComesBackOnANewAddress(t *testing.T) {
	t.Parallel()
	for name, machine := range map[string]string{"dns": "localhost", "ipv6": "::1"} {
		t.Run(name, func(t *testing.T) {
			probe, err := net.Listen("tcp", net.JoinHostPort(machine, "0"))
			if err != nil {
				t.Skipf("this machine cannot listen on %s: %v", machine, err)
			}
			_ = probe.Close()
			place := func(h *harness.Host, addr string) {
				_, port, _ := net.SplitHostPort(addr)
				h.Peer = net.JoinHostPort(machine, port)
				h.SetFlag("--listen", h.Peer)
				h.SetFlag("--advertise", h.Peer)
			}
			harness.EachTransport(t, func(t *testing.T, transport string) {
				c := harness.New(t, transport, "--shards", "3")
				for _, name := range []string{"a", "b", "c"} {
					h := c.Add(name)
					place(h, h.Peer)
				}
				c.Found("a", "b", "c")
				kv := c.Client()
				load := harness.StartCounters(t, kv, 8, 2)
				load.AwaitProgress(1)

				a, b, moved := c.Hosts[0], c.Hosts[1], c.Hosts[2]
				moved.Kill()
				place(moved, moved.Spare)
				c.Start(moved)
				awaitBoot(t, moved, 2, a, b)
				// From here on, no write commits without the host that moved.
				a.Kill()
				load.AwaitProgress(3)
				load.Stop()
				load.Check(t.Context(), kv)
			})
		})
	}
}

// awaitBoot waits until a host, in its nth run, and its peers hear each other.
func awaitBoot(t *testing.T, h *harness.Host, n int, peers ...*harness.Host) {
	t.Helper()
	live := regexp.MustCompile(`"msg":"peer is live".*"peer":([^,]+),"epoch":(\d+)`)
	heard := func(by *harness.Host, epoch int) int {
		ids := map[string]bool{}
		for _, match := range live.FindAllStringSubmatch(by.Output(), -1) {
			if match[2] == strconv.Itoa(epoch) {
				ids[match[1]] = true
			}
		}
		return len(ids)
	}
	harness.Eventually(t, func() error {
		for _, peer := range peers {
			if heard(peer, n) == 0 {
				return fmt.Errorf("host %s has not heard run %d of host %s", peer.Name, n, h.Name)
			}
		}
		if got := heard(h, 1); got < len(peers) {
			return fmt.Errorf("host %s has heard %d of %d peers", h.Name, got, len(peers))
		}
		return nil
	})
}
