// Package observe tests the daemon's telemetry from outside: what a collector,
// Prometheus and a browser get from real processes.
package observe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/daemon"
	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
	"github.com/rafthost/raft-host/transport/tcp"
)

// slowHostVariable makes the test binary a daemon, and holds its slowHost.
const slowHostVariable = "OBSERVE_TEST_SLOW_HOST"

func TestMain(m *testing.M) {
	if settings := os.Getenv(slowHostVariable); settings != "" {
		fmt.Fprintln(os.Stderr, serveSlowly(settings))
		os.Exit(1)
	}
	if settings := os.Getenv(faultyAppVariable); settings != "" {
		fmt.Fprintln(os.Stderr, serveFaultyApp(settings))
		os.Exit(1)
	}
	os.Exit(harness.Main(m))
}

type slowHost struct {
	Name, Dir, KeyFile, Peer, API, Transport string
	Delay                                    time.Duration
}

// slowDown restarts a host as the same daemon on a disk whose syncs take longer.
func slowDown(t *testing.T, h *harness.Host, delay time.Duration, env ...string) {
	t.Helper()
	h.Stop()
	flag := func(name string) string { return h.Args[slices.Index(h.Args, name)+1] }
	settings, err := json.Marshal(slowHost{h.Name, h.Dir, flag("--key-file"), h.Peer, h.API, flag("--transport"), delay})
	check(t, err)
	self, err := os.Executable()
	check(t, err)
	h.Process = harness.SpawnProgram(t, "slow host "+h.Name, self, append(env, slowHostVariable+"="+string(settings)))
	h.AwaitOutput(`"msg":"ready"`)
}

func serveSlowly(settings string) error {
	var h slowHost
	if err := json.Unmarshal([]byte(settings), &h); err != nil {
		return err
	}
	id, err := identity.FromKeyFile(h.KeyFile)
	if err != nil {
		return err
	}
	var peers transport.Transport
	if h.Transport == "tcp" {
		peers, err = tcp.Listen(h.Peer, id)
	} else {
		peers, err = quic.Listen(h.Peer, id)
	}
	if err != nil {
		return err
	}
	defer vfs.Mount(h.Dir, slowFS{vfs.OS, func(int64) time.Duration { return h.Delay }})()
	s, err := daemon.Start(daemon.Config{
		Host: host.Config{
			Name: h.Name, Dir: h.Dir, Logger: slog.New(slog.NewJSONHandler(os.Stderr, nil)),
			Transport: peers,
		},
		Listen: h.Peer, API: h.API, Shards: 1,
	})
	if err != nil {
		return err
	}
	return errors.Join(s.Wait(context.Background()), s.Close())
}

type slowFS struct {
	vfs.FS
	// delay is what a sync takes after so many bytes were written.
	delay func(bytes int64) time.Duration
}

func (fs slowFS) Create(name string) (vfs.File, error) {
	f, err := fs.FS.Create(name)
	return &slowFile{File: f, delay: fs.delay}, err
}

func (fs slowFS) Open(name string) (vfs.File, error) {
	f, err := fs.FS.Open(name)
	return &slowFile{File: f, delay: fs.delay}, err
}

type slowFile struct {
	vfs.File
	delay    func(bytes int64) time.Duration
	unsynced atomic.Int64
}

func (f *slowFile) WriteAt(p []byte, offset int64) (int, error) {
	f.unsynced.Add(int64(len(p)))
	return f.File.WriteAt(p, offset)
}

func (f *slowFile) Sync() error {
	time.Sleep(f.delay(f.unsynced.Swap(0)))
	return f.File.Sync()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ask makes a request that must succeed, a POST if it has a body, and returns the answer.
func ask(t *testing.T, url, body string, header http.Header) string {
	t.Helper()
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	req, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	check(t, err)
	req.Header = header
	res, err := harness.HTTP.Do(req)
	check(t, err)
	defer res.Body.Close()
	answer, err := io.ReadAll(res.Body)
	if check(t, err); res.StatusCode != http.StatusOK {
		t.Fatalf("%s: %s: %s", url, res.Status, answer)
	}
	return string(answer)
}

// keyIn returns a key of a shard.
func keyIn(s harness.Shard, prefix string) string {
	for i := 0; ; i++ {
		key := fmt.Sprint(prefix, i)
		if slot := ops.Slot([]byte(key)); s.Slots[0] <= slot && slot <= s.Slots[1] {
			return key
		}
	}
}
