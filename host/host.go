package host

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"maps"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/feeds"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/internal/net/mesh"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/snapshotstream"
)

// A Host runs the replicas of one process. Its methods are safe for concurrent use.
type Host struct {
	config   Config
	dir      *dataDir
	mesh     *mesh.Mesh
	engine   *engine.Engine
	sender   *snapshotstream.Sender
	receiver *snapshotstream.Receiver
	events   events
	ids      *registrar
	copies   *copies
	captured captured
	gate     gate
	feeds    *feeds.Hub
	sources  metricSources
	// stopMetrics is nil until metrics are observed.
	stopMetrics         func() error
	unregisterLockWaits func()

	running  sync.WaitGroup // the engine
	done     chan struct{}
	closeErr error
}

// Open starts a host, and brings back the replicas that its directory holds. It
// does not wait for other hosts: calls that need them do.
func Open(config Config) (*Host, error) {
	if config.Transport == nil {
		return nil, errors.New("a host needs a transport")
	}
	h := &Host{config: config.withDefaults(), done: make(chan struct{})}
	h.config.Logger = h.config.Logger.With("host", config.Name)
	if err := h.open(); err != nil {
		return nil, errors.Join(err, h.release())
	}
	h.mesh.Handle(createCall, h.serveCreate)
	h.mesh.Handle(removeCall, h.serveRemove)
	h.mesh.Handle(registryCall, h.ids.serve)
	h.mesh.Handle(forceCall, h.serveForce)
	h.mesh.Handle(kindsCall, h.serveKinds)
	h.openJournal()
	h.mesh.Handle(feeds.SubscribeCall, h.feeds.ServeSubscribe)
	h.mesh.Handle(feeds.PushCall, h.feeds.ServePush)
	h.copies = newCopies(h)
	h.captured.open(h)
	h.mesh.Start(endpoint{h.engine, h.receiver})
	go h.run()
	return h, nil
}

func (h *Host) open() (err error) {
	c := h.config
	if err := c.check(); err != nil {
		return err
	}
	if h.dir, err = openDir(c); err != nil {
		return err
	}
	hasIdentity, hasLog, err := h.dir.contents()
	if err != nil {
		return err
	}
	if hasLog && !hasIdentity {
		return datadir.Lost(c.Dir, "identity file")
	}
	h.mesh, err = mesh.Open(mesh.Config{
		Name: c.Name, Advertise: c.Advertise, Labels: c.Labels, FS: h.dir.fs, Dir: c.Dir, Transport: c.Transport,
		Founders: c.Founders, Join: c.Join, Timeout: c.ElectionTimeout, Logger: c.Logger,
		LibraryCall: isLibraryCall,
		Supports:    level.Versions{Level: c.MaxLevel, App: c.AppVersion}, Release: programVersion(),
	})
	if err != nil {
		return err
	}
	if !hasLog && hasIdentity && h.mesh.ClusterID() != 0 {
		return datadir.Lost(c.Dir, datadir.Log)
	}
	streams := snapshotstream.Config{BytesPerSecond: c.SnapshotBytesPerSecond, Concurrency: c.SnapshotConcurrency, Compress: true}
	h.sender, h.receiver = snapshotstream.NewSender(streams), snapshotstream.NewReceiver(streams)
	h.feeds = h.newFeeds()
	if h.engine, err = engine.Open(h.engineConfig()); err != nil {
		return err
	}
	if h.ids, err = openRegistrar(h); err != nil {
		return err
	}
	h.stopMetrics, err = h.engine.Recorder().Observe(h.reading)
	return err
}

func (h *Host) engineConfig() engine.Config {
	c, cores := h.config, runtime.GOMAXPROCS(0)
	e := engine.Config{
		Host: h.mesh.ID(), Epoch: h.mesh.Epoch(), FS: h.dir.fs, Dir: c.Dir, Now: time.Now,
		Factories: maps.Clone(c.Machines), Logger: c.Logger,
		Telemetry: telemetry.Config{
			Traces: c.TracerProvider, Metrics: c.MeterProvider, Sample: c.Sample, Detailed: c.DetailedTraces, Name: h.nameOf,
			Slow: c.SlowRequest, Heartbeat: h.heartbeat(),
		},
		Level: h.Level, AppVersion: h.AppVersion,
		OpenStream: h.openStream, Redial: h.mesh.Redial, Observe: h.observe, HostName: h.mesh.Name, Publish: h.feeds.Publish,
		// The transport, the log and the state machines need the other cores.
		Workers: max(1, cores/2), Appliers: max(4, cores), Readers: max(1, cores/2), Senders: c.SnapshotConcurrency,
		CatchUpBytes: max(0, c.CatchUpBytes), FreeBytes: h.dir.freeBytes,
		LogBytes: c.LogBytes, MemoryBytes: c.MemoryBytes, InlineBytes: inlineBytes, KeepRemoved: keepRemoved,
		MaxClients: maxClients, MaxResultBytes: maxResultBytes,
	}
	_, _ = rand.Read(e.Seed[:]) // it never fails
	return e
}

func (h *Host) openStream(ctx context.Context, to shard.HostID, header []byte) (replica.Stream, error) {
	w, err := h.sender.Open(ctx, func(ctx context.Context) (io.ReadWriteCloser, error) { return h.mesh.DialBulk(ctx, to) }, header)
	if err != nil {
		h.config.Logger.Warn("cannot start a snapshot", "peer", h.mesh.Name(to), "error", err)
		return nil, err
	}
	return w, nil
}

// endpoint is the engine as the mesh sees it.
type endpoint struct {
	*engine.Engine
	receiver *snapshotstream.Receiver
}

func (e endpoint) ServeBulk(peer shard.HostID, conn io.ReadWriteCloser) {
	// The sender hears of any failure, and it is the sender that tries again.
	_ = e.receiver.Serve(conn, peer.String(), func(header []byte, r io.Reader) error {
		return e.ReceiveSnapshot(peer, header, r)
	})
}

func (h *Host) heartbeat() time.Duration { return h.config.ElectionTimeout / raft.ElectionTicks }

// run lasts until Close or a fault, and then lets go of everything.
func (h *Host) run() {
	defer close(h.done)
	defer h.startTelemetry()()
	h.running.Go(func() { h.engine.Run(h.heartbeat()) })
	h.running.Go(h.spreadRemovals)
	h.running.Go(h.ids.run)
	select {
	case err := <-h.mesh.Failed():
		h.engine.Stop(err)
	case <-h.engine.Done():
	}
	if err := h.Err(); err != nil {
		h.config.Logger.Error("the host has stopped", "error", err)
	}
	h.events.close()
	h.feeds.Close()
	released := make(chan error, 1)
	go func() { released <- h.release() }()
	h.closeErr = h.awaitRelease(released)
}

// release closes whatever has been opened. The connections go first, since they
// need not wait for a state machine.
func (h *Host) release() error {
	var errs []error
	if h.stopMetrics != nil {
		errs = append(errs, h.stopMetrics())
	}
	if h.receiver != nil {
		errs = append(errs, h.receiver.Close())
	}
	if h.mesh != nil {
		errs = append(errs, h.mesh.Close())
	} else {
		errs = append(errs, h.config.Transport.Close())
	}
	h.gate.open()
	h.running.Wait()
	h.captured.close()
	if h.ids != nil {
		errs = append(errs, h.ids.Close())
	}
	if h.engine != nil {
		errs = append(errs, h.engine.Close())
	}
	if h.dir != nil {
		errs = append(errs, h.dir.unlock())
	}
	return errors.Join(errs...)
}

// Ready waits until the host has founded or joined its cluster. After a restart
// it returns at once.
func (h *Host) Ready(ctx context.Context) error {
	if err := h.mesh.Ready(ctx); err != nil {
		return err
	}
	return h.ids.awaitIntroduction(ctx)
}

// Done is closed once the host has stopped, by Close or by a fault.
func (h *Host) Done() <-chan struct{} { return h.done }

// Err returns the fault that stopped the host, such as a failed sync, or nil.
func (h *Host) Err() error { return h.engine.Fault() }

// Close stops the host and closes its state machines. Calls in flight fail with
// [shard.ErrClosed]. Call [Host.Resign] first to spare the cluster elections.
//
// If a state machine is stuck, Close gives up after five election timeouts with a
// [shard.ErrStuck]. The host has then left the network, but keeps its directory
// locked and its state machines open until the stuck call returns.
func (h *Host) Close() error {
	h.engine.Stop(nil)
	<-h.done
	return h.closeErr
}

// BalanceLeaders turns this host's part in spreading leaders on or off. It starts
// on: a shard's leader then hands over to the voter whose turn it is by the
// shard's ID, unless [Shard.TransferLeadership] chose that leader.
func (h *Host) BalanceLeaders(on bool) { h.engine.BalanceLeaders(on) }

// SetLowOnDisk tells this host which hosts are low on disk, itself included. Give every
// host the same list, as package cluster does. A shard that has a quorum of live voters
// without those hosts does not let them lead. With full, from level 2, this host also
// stores no entries of such a shard: it falls behind, and catches up once it has room.
func (h *Host) SetLowOnDisk(hosts []shard.HostID, full bool) {
	h.engine.SetLowDisks(replica.LowDisks{Hosts: slices.Clone(hosts), Full: full})
}

// Resign hands over the leadership of every shard that has another voter to take
// it, and has the host refuse leadership from then on.
func (h *Host) Resign(ctx context.Context) error {
	h.engine.Resign()
	return h.poll(ctx, func() (bool, error) {
		leading := false
		err := h.await(ctx, func(done func(error)) {
			h.engine.CanHandOver(func(can bool) { leading = can; done(nil) })
		})
		return err == nil && !leading, err
	})
}

// Replicas returns this host's own view of each replica that it holds, in the
// order of their IDs. It needs no quorum, and wakes no shard.
func (h *Host) Replicas(ctx context.Context) ([]shard.Status, error) {
	var all []shard.Status
	if err := h.visit(ctx, func(r *replica.Replica) { all = append(all, r.Status()) }); err != nil {
		return nil, err
	}
	slices.SortFunc(all, func(a, b shard.Status) int { return cmp.Compare(a.ID, b.ID) })
	return all, nil
}

// visit calls fn for each replica. After an error fn may still be running.
func (h *Host) visit(ctx context.Context, fn func(*replica.Replica)) error {
	return h.await(ctx, func(done func(error)) { h.engine.Visit(fn, func() { done(nil) }) })
}

// await starts something in the engine, and waits for it to call done.
func (h *Host) await(ctx context.Context, start func(done func(error))) error {
	result := make(chan error, 1)
	start(func(err error) { result <- err })
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	case <-h.engine.Done():
		return h.engine.Err()
	}
}

// poll calls try until it is done or fails, with pauses that grow to a heartbeat.
func (h *Host) poll(ctx context.Context, try func() (done bool, err error)) error {
	for attempt := 0; ; attempt++ {
		if done, err := try(); done || err != nil {
			return err
		}
		if !backoff.SleepUnless(ctx, backoff.Delay(attempt, h.heartbeat()/32, h.heartbeat()), h.engine.Done()) {
			return cmp.Or(ctx.Err(), h.engine.Err())
		}
	}
}
