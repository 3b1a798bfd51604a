package host_test

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

func TestTheApplicationsVersionRisesOnlyWhenEveryHostSupportsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		versions := map[string]uint32{"a": 4, "b": 4, "c": 4}
		c := hosttest.New(t, hosttest.Config{Configure: func(c *host.Config) { c.AppVersion = versions[c.Name] }})
		want := func(version uint32) {
			t.Helper()
			for _, name := range c.Names() {
				if h := c.Host(name); h.Level() != 2 || h.AppVersion() != version {
					t.Fatalf("%s has level %d and version %d, want 2 and %d", name, h.Level(), h.AppVersion(), version)
				}
			}
		}
		run := func(name string, version uint32) {
			versions[name] = version
			c.Restart(name)
		}
		want(4)
		run("a", 5)
		run("b", 5)
		err := c.Host("a").FinishUpgrade(t.Context())
		if !errors.Is(err, shard.ErrNeedsUpgrade) || !strings.Contains(err.Error(), `host "c" supports only level 2 and application version 4`) {
			t.Fatalf("with an old host: %v", err)
		}
		if m, _ := c.Host("a").Lookup("b"); m.AppVersion != 5 || m.MaxLevel != 2 || m.MinLevel != 2 || m.Version == "" {
			t.Errorf("a knows b as %+v", m)
		}
		run("b", 4)
		want(4)
		run("b", 5)
		run("c", 5)
		if err := c.Host("c").FinishUpgrade(t.Context()); err != nil {
			t.Fatal(err)
		}
		want(5)
	})
}

func TestAHostBelowTheAgreedVersionNeitherStartsNorJoins(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network, dirs := memory.NewNetwork(), map[string]string{"a": t.TempDir(), "b": t.TempDir()}
		start := func(config host.Config) (io.Closer, error) {
			var err error
			if config.Transport, err = network.Listen(config.Name); err != nil {
				t.Fatal(err)
			}
			config.Dir = dirs[config.Name]
			h, err := host.Open(config)
			if err != nil {
				return nil, err
			}
			t.Cleanup(func() { _ = h.Close() })
			return h, h.Ready(t.Context())
		}
		refused := func(config host.Config, words string) {
			t.Helper()
			if _, err := start(config); err == nil || !strings.Contains(err.Error(), words) {
				t.Errorf("got %v, want %q", err, words)
			}
		}
		a, err := start(host.Config{Name: "a", AppVersion: 3})
		if err != nil {
			t.Fatal(err)
		}
		refused(host.Config{Name: "b", AppVersion: 2, Join: []string{"a"}}, "bound the cluster to level 2 and application version 3")
		if err := a.Close(); err != nil {
			t.Fatal(err)
		}
		refused(host.Config{Name: "a", AppVersion: 2}, "needs level 2 and application version 3")
		refused(host.Config{Name: "a", AppVersion: 3, MaxLevel: 1}, "needs level 2")
		refused(host.Config{Name: "a", AppVersion: 3, MaxLevel: 99}, "MaxLevel is 99")
	})
}
