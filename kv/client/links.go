package client

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/remote"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

const (
	minRedial         = 50 * time.Millisecond
	maxRedial         = 2 * time.Second
	maxAttemptTimeout = time.Minute
)

// links is the client's connections. A call only ever takes one that is already
// up, so an address that cannot be reached delays nothing.
type links struct {
	pool *remote.Pool
	life context.Context
	stop context.CancelFunc
	work sync.WaitGroup

	cluster       atomic.Uint64 // changed under mu, by admit
	routesVersion atomic.Uint64 // of the client's routes
	staleRoutes   runq.Signal   // It is notified when the routes may be out of date.

	mu         sync.RWMutex
	brokeAt    time.Time // when a link last went down
	up         []*link
	addresses  map[shard.HostID]string
	dials      map[string]*dial // by address
	changed    chan struct{}    // closed and replaced when a dial ends
	lastError  error
	watchLinks map[string]*watchLink // by address
}

// A dial is the history of one address.
type dial struct {
	busy     bool         // connecting or connected
	host     shard.HostID // that answers there, while connected
	failures int
	failedAt time.Time
	err      apiconv.RemoteError
}

func newLinks(pool *remote.Pool) *links {
	ls := &links{pool: pool, staleRoutes: runq.NewSignal(), dials: map[string]*dial{}, watchLinks: map[string]*watchLink{}, changed: make(chan struct{})}
	ls.life, ls.stop = context.WithCancel(context.Background())
	return ls
}

func (ls *links) close() {
	ls.mu.Lock()
	ls.stop()
	ls.mu.Unlock()
	ls.work.Wait()
	ls.pool.Close()
}

func (ls *links) setAddresses(list []*pb.RoutesResponse_Address) {
	addresses := map[shard.HostID]string{}
	for _, a := range list {
		addresses[shard.HostID(a.GetHost())] = a.GetApiAddress()
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.addresses = addresses
}

// ask makes one attempt at a call, on the given host if it can. With no reply,
// sent says whether the call may have left. A reply's error is also returned as
// a RemoteError. The host is given attemptTimeout, which doubles if it is used up.
// Unless cluster is zero, the call goes to no other.
func (ls *links) ask(ctx context.Context, cluster uint64, host shard.HostID, call *pb.Call, bytes int, attemptTimeout *time.Duration) (reply *pb.Reply, sent bool, err error) {
	l, err := ls.pick(ctx, host)
	if err != nil {
		return nil, false, err
	}
	if cluster != 0 && l.cluster != cluster {
		return nil, false, errRecovered
	}
	if trace.SpanContextFromContext(ctx).IsValid() {
		headers := propagation.MapCarrier{}
		propagation.TraceContext{}.Inject(ctx, headers)
		call.Traceparent, call.Tracestate = headers["traceparent"], headers["tracestate"]
	}
	start := time.Now()
	if reply, sent, err = l.ask(ctx, call, bytes, remote.FitTimeout(ctx, *attemptTimeout)); reply.GetError() == nil {
		return reply, sent, err
	}
	if time.Since(start) >= *attemptTimeout {
		*attemptTimeout = min(2**attemptTimeout, maxAttemptTimeout)
	}
	return reply, true, apiconv.RemoteError{Proto: reply.GetError()}
}

// askAny repeats a read that any host can answer.
func (ls *links) askAny(ctx context.Context, bytes int, call func() *pb.Call) (*pb.Reply, error) {
	attemptTimeout := remote.FirstAttempt
	var lastErr error // the last that a host gave
	for attempt := 0; ; attempt++ {
		reply, _, err := ls.ask(ctx, 0, 0, call(), bytes, &attemptTimeout)
		if failure, ok := errors.AsType[apiconv.RemoteError](err); !ok || !failure.Temporary() {
			return reply, remote.TimedOut(err, lastErr)
		}
		if reply != nil {
			lastErr = err
		}
		if stopped := remote.Pause(ctx, attempt); stopped != nil {
			return nil, remote.TimedOut(fmt.Errorf("%w: %w", stopped, err), lastErr)
		}
	}
}

// pick returns the link to a host or else, while that is dialled, any other.
func (ls *links) pick(ctx context.Context, host shard.HostID) (*link, error) {
	ls.mu.RLock()
	i := slices.IndexFunc(ls.up, func(l *link) bool { return l.host == host })
	if i >= 0 {
		defer ls.mu.RUnlock()
		return ls.up[i], nil
	}
	ls.mu.RUnlock()
	for {
		l, changed, err := ls.pickOther(host)
		if l != nil || err != nil {
			return l, err
		}
		select {
		case <-changed:
		case <-time.After(minRedial):
		case <-ctx.Done():
			return nil, ls.gaveUp(ctx)
		}
	}
}

func (ls *links) pickOther(host shard.HostID) (*link, <-chan struct{}, error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.life.Err() != nil {
		return nil, nil, ErrClosed
	}
	if addr := ls.addresses[host]; addr != "" {
		if d := ls.dials[addr]; d != nil && d.host != 0 && d.host != host {
			ls.staleRoutes.Notify() // another host has taken its address
		}
		ls.dial(addr, maxRedial)
	} else if host != 0 {
		ls.staleRoutes.Notify()
	}
	if len(ls.up) > 0 {
		if host == 0 {
			// The links that are up may all lead to hosts that are cut off.
			ls.dialEndpoints(maxRedial)
		}
		return ls.up[rand.N(len(ls.up))], nil, nil
	}
	ls.dialEndpoints(4 * minRedial)
	for _, addr := range ls.addresses {
		ls.dial(addr, 4*minRedial)
	}
	// Waiting is pointless once an endpoint has refused for good and no other
	// is still being tried.
	var refusal error
	for _, addr := range ls.pool.Endpoints() {
		if d := ls.dials[addr]; d.busy {
			return nil, ls.changed, nil
		} else if !d.err.Temporary() {
			refusal = d.err
		}
	}
	return nil, ls.changed, refusal
}

func (ls *links) gaveUp(ctx context.Context) error {
	ls.mu.RLock()
	defer ls.mu.RUnlock()
	if ls.lastError == nil {
		return fmt.Errorf("no host answered: %w", ctx.Err())
	}
	return fmt.Errorf("no host answered: %w: %w", ctx.Err(), ls.lastError)
}

func (ls *links) dialEndpoints(maxWait time.Duration) {
	for _, addr := range ls.pool.Endpoints() {
		ls.dial(addr, maxWait)
	}
}

// dial starts a link, unless the address has one or failed a moment ago. The
// caller holds mu.
func (ls *links) dial(addr string, maxWait time.Duration) {
	d := ls.dials[addr]
	if d == nil {
		d = new(dial)
		ls.dials[addr] = d
	}
	if d.busy || time.Since(d.failedAt) < min(minRedial<<min(d.failures, 10), maxWait) {
		return
	}
	d.busy = true
	ls.work.Go(func() {
		l := newLink()
		l.addr = addr
		err := ls.serve(l, addr, d)
		failure, ok := errors.AsType[apiconv.RemoteError](err)
		if !ok {
			failure = apiconv.FromConnect(addr, err)
		}
		ls.mu.Lock()
		ls.up = slices.DeleteFunc(ls.up, func(other *link) bool { return other == l })
		if l.host != 0 {
			ls.brokeAt = time.Now()
		}
		*d = dial{failures: d.failures + 1, failedAt: time.Now(), err: failure}
		ls.lastError = failure
		ls.announce()
		ls.mu.Unlock()
		l.fail(apiconv.RemoteError{Proto: &pb.Error{Reason: pb.Reason_REASON_UNAVAILABLE, Message: failure.Error()}})
		ls.staleRoutes.Notify()
	})
}

// serve returns when the link has broken.
func (ls *links) serve(l *link, addr string, d *dial) error {
	return l.run(ls.life, ls.pool.Client(addr), func(res *pb.PipelineResponse) error {
		if res.GetRoutesVersion() > ls.routesVersion.Load() {
			ls.staleRoutes.Notify()
		}
		if l.host != 0 {
			return nil
		}
		ls.mu.Lock()
		defer ls.mu.Unlock()
		if err := ls.admit(addr, res); err != nil {
			return err
		}
		l.cluster, l.host, d.failures, ls.lastError = res.GetCluster(), shard.HostID(res.GetHost()), 0, nil
		d.host, ls.up = l.host, append(ls.up, l)
		ls.announce()
		return nil
	})
}

func (ls *links) announce() {
	close(ls.changed)
	ls.changed = make(chan struct{})
}
