package integration

import (
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

// failingLoads returns the address of a proxy to a host, which refuses every load
// after the first few.
func failingLoads(t *testing.T, api string, allowed int64) net.Addr {
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: api})
	proxy.Transport = &http.Transport{Protocols: &protocols}
	proxy.ErrorHandler = func(http.ResponseWriter, *http.Request, error) {}
	proxy.ErrorLog = log.New(io.Discard, "", 0) // clients hang up on their pipelines
	var loads atomic.Int64
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == rpc.BackupServiceLoadProcedure && loads.Add(1) > allowed {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		proxy.ServeHTTP(w, r)
	}))
	server.Config.Protocols = &protocols
	server.Start()
	t.Cleanup(server.Close)
	return server.Listener.Addr()
}

func TestOnlyAnInterruptedRestoreOfTheSameBackupIsResumed(t *testing.T) {
	t.Parallel()
	first, second := t.TempDir(), filepath.Join(t.TempDir(), "second")
	if err := os.Mkdir(filepath.Join(first, "lost+found"), 0o700); err != nil {
		t.Fatal(err)
	}
	source, target := harness.New(t, "tcp", "--shards", "2"), harness.New(t, "tcp", "--shards", "1")
	source.Found("a")
	target.Found("x")
	source.Must("put", "a", "1")
	source.Must("put", "b", "2")
	source.Must("backup", first)
	source.Must("del", "a")
	wantWords(t, source.Run("restore", first, "--resume"), 1, "no interrupted restore")
	source.Must("del", "b")
	wantWords(t, source.Run("restore", first, "--resume"), 1, "no interrupted restore")
	source.Must("backup", second)

	// One that may not load leaves no mark, and one that wrote nothing can be resumed.
	api := target.Hosts[0].API
	wantWords(t, target.Run("restore", first, "--endpoints", failingLoads(t, api, 0).String()), 1, "nothing was loaded")
	wantWords(t, target.Run("restore", first, "--resume", "--endpoints", failingLoads(t, api, 2).String()), 1, "incomplete")
	wantWords(t, target.Run("status"), 0, "A restore is unfinished")
	wantWords(t, target.Run("status", "--json"), 0, `"unfinished_restore"`)
	wantWords(t, target.Run("backup", t.TempDir()), 1, "a restore is unfinished")
	wantWords(t, target.Run("restore", first), 1, "give --resume")
	wantWords(t, target.Run("restore", second, "--resume"), 1, "another backup")
	target.Must("restore", first, "--resume")
	if keys, status := target.Must("scan"), target.Must("status"); keys != "a\nb\n" || strings.Contains(status, "restore") {
		t.Errorf("the keys are %q, and the status is %s", keys, status)
	}
	target.Must("del", "a")
	target.Must("del", "b")
	wantWords(t, target.Run("restore", first, "--resume"), 1, "no interrupted restore")
}
