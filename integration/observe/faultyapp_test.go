package observe

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/lockwait"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/tcp"
)

// faultyAppVariable makes the test binary a host of an application whose disk, link and state
// machines can be made slow while it runs. It holds the host's appHost.
const faultyAppVariable = "OBSERVE_TEST_FAULTY_APP"

type appHost struct {
	Name, Dir, Peer, API string
	Key                  []byte
	Founders             map[string]string
}

// faults are what a POST to /faults sets.
type faults struct {
	// A sync takes Sync, and PerMiB more for what was written before it.
	Sync, PerMiB time.Duration
	// Send delays each write to a peer, and Snapshot each call of that method.
	Send, Snapshot time.Duration
}

// work is what a POST to /work has the host do.
type work struct {
	Shard shard.ID
	Read  bool
	// Count requests are made at once. Each has so many bytes, and takes its state machine Cost.
	Count, Bytes int
	Cost         time.Duration
	// Lock is how long each request holds a lock that all need.
	Lock time.Duration
}

type faultyApp struct {
	faults atomic.Pointer[faults]
	lock   sync.Mutex
}

func serveFaultyApp(settings string) error {
	var h appHost
	if err := json.Unmarshal([]byte(settings), &h); err != nil {
		return err
	}
	id, err := identity.FromKey(h.Key)
	if err != nil {
		return err
	}
	peers, err := tcp.Listen(h.Peer, id)
	if err != nil {
		return err
	}
	app := new(faultyApp)
	app.faults.Store(new(faults))
	defer vfs.Mount(h.Dir, slowFS{vfs.OS, func(bytes int64) time.Duration {
		f := app.faults.Load()
		return f.Sync + f.PerMiB*time.Duration(bytes)>>20
	}})()
	machine := func(shard.Info) (shard.StateMachine, error) { return costlyMachine{app}, nil }
	return admin.Run(context.Background(), cluster.Config{
		Host: host.Config{
			Name: h.Name, Dir: h.Dir, Founders: h.Founders, Transport: slowTransport{peers, app}, Logger: slog.New(slog.NewJSONHandler(os.Stderr, nil)),
		},
		Spaces: []cluster.Space{{Kind: "costly", Machine: machine, Splits: []string{"h", "p"}}},
	}, admin.Config{Addr: h.API}, app.routes)
}

func (app *faultyApp) routes(c *cluster.Cluster) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /faults", func(w http.ResponseWriter, r *http.Request) {
		f := new(faults)
		if err := json.NewDecoder(r.Body).Decode(f); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		}
		app.faults.Store(f)
	})
	mux.HandleFunc("POST /work", func(w http.ResponseWriter, r *http.Request) {
		var job work
		err := json.NewDecoder(r.Body).Decode(&job)
		if err == nil {
			err = app.do(r.Context(), c.Host(), job)
		}
		if err != nil {
			http.Error(w, strconv.Quote(err.Error()), admin.HTTPStatus(err))
		}
	})
	return mux
}

func (app *faultyApp) do(ctx context.Context, h *host.Host, job work) error {
	if job.Lock > 0 {
		began := time.Now()
		app.lock.Lock()
		defer app.lock.Unlock()
		lockwait.Record(h.ID(), job.Shard, time.Since(began))
		time.Sleep(job.Lock)
	}
	data := append(binary.BigEndian.AppendUint64(nil, uint64(job.Cost)), make([]byte, job.Bytes)...)
	if job.Read {
		_, err := h.Shard(job.Shard).Read(ctx, data)
		return err
	}
	commands := make([][]byte, max(1, job.Count))
	for i := range commands {
		commands[i] = data
	}
	_, err := h.Shard(job.Shard).WriteBatch(ctx, commands)
	return err
}

// A costlyMachine has no state, and takes as long as each request says.
type costlyMachine struct{ app *faultyApp }

func costOf(data []byte) time.Duration { return time.Duration(binary.BigEndian.Uint64(data)) }

func (costlyMachine) Apply(commands []shard.Command) error {
	var cost time.Duration
	for _, c := range commands {
		cost += costOf(c.Data)
	}
	time.Sleep(cost)
	return nil
}

func (costlyMachine) Query(query []byte) ([]byte, error) {
	time.Sleep(costOf(query))
	return nil, nil
}

func (m costlyMachine) Snapshot() (shard.Snapshot, error) {
	time.Sleep(m.app.faults.Load().Snapshot)
	return emptySnapshot{bytes.NewReader(nil), io.NopCloser(nil)}, nil
}

func (costlyMachine) Restore(io.Reader) error { return nil }

type emptySnapshot struct {
	io.WriterTo
	io.Closer
}

type slowTransport struct {
	transport.Transport
	app *faultyApp
}

func (t slowTransport) Dial(ctx context.Context, addr string, lane transport.Lane) (transport.Conn, error) {
	return t.wrap(t.Transport.Dial(ctx, addr, lane))
}

func (t slowTransport) Accept(ctx context.Context) (transport.Conn, error) {
	return t.wrap(t.Transport.Accept(ctx))
}

func (t slowTransport) wrap(c transport.Conn, err error) (transport.Conn, error) {
	if err != nil {
		return nil, err
	}
	return slowConn{c, t.app}, nil
}

type slowConn struct {
	transport.Conn
	app *faultyApp
}

func (c slowConn) Write(p []byte) (int, error) {
	time.Sleep(c.app.faults.Load().Send)
	return c.Conn.Write(p)
}
