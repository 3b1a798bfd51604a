package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/export"
	"github.com/rafthost/raft-host/shard"
)

const (
	// capturedAtOnce is how many shards are read together.
	capturedAtOnce = 4096
	// A hold lasts at most an election timeout, and holdPerShard for each shard.
	holdPerShard = 200 * time.Microsecond
	// holdAttempts is how many holds a capture tries.
	holdAttempts = 5
	// quorumTimeouts is how many election timeouts a capture waits for a shard, while it holds nothing.
	quorumTimeouts = 20
)

// CaptureOptions says what to capture.
type CaptureOptions struct {
	// Shards lists the shards. It is called again while writes are held, so it must not write. If it
	// fails then, the capture lets writes go on and tries again.
	Shards func(context.Context) ([]shard.ID, error)
	// Query, unless nil, is put to each shard as of the instant: see [Capture.Answer].
	Query []byte
}

// A Capture is snapshots of some shards that are all of one instant. They stay on the hosts that took
// them, until they are read, the capture is closed or this host dies. A replica that is removed keeps
// its data until then. One goroutine at a time may use a Capture.
type Capture struct {
	// Shards are those that were last listed.
	Shards []shard.ID
	// Held is for how long writes were last held.
	Held time.Duration

	host     *Host
	options  CaptureOptions
	token    uint64
	parts    map[shard.ID]*capturedShard
	stop     context.CancelFunc
	renewing sync.WaitGroup
}

type capturedShard struct {
	// holder has a snapshot that it took for a call, after a read saw index.
	holder      shard.HostID
	call, index uint64
	answer      []byte
}

// Capture takes snapshots of some shards at one instant, which is after every write acknowledged
// before the call. The capture must be closed. It needs level 2.
//
// It reads each shard's index, takes its snapshot, and reads all the indexes again. If none has
// moved, the snapshots are the state at the instant between. So that this comes about, every live
// host holds up new writes meanwhile, to any shard: even [Shard.Submit] waits. The hold ends by
// itself within an election timeout if this host dies. No safety depends on it.
func (h *Host) Capture(ctx context.Context, o CaptureOptions) (*Capture, error) {
	switch err := h.Ready(ctx); {
	case err != nil:
		return nil, err
	case h.Level() < copiesLevel:
		return nil, fmt.Errorf("a capture needs level %d: %w", copiesLevel, shard.ErrNeedsUpgrade)
	case o.Shards == nil:
		return nil, errors.New("a capture needs a function that lists its shards")
	}
	if o.Query == nil {
		o.Query = []byte(codec.KindQuery)
	}
	c := &Capture{host: h, options: o, token: rand.Uint64(), parts: map[shard.ID]*capturedShard{}}
	var life context.Context
	life, c.stop = context.WithCancel(h.engine.Context())
	c.renewing.Go(func() {
		for backoff.Sleep(life, h.config.ElectionTimeout) {
			c.tellAll(life, stepRenew, 0, h.config.ElectionTimeout)
		}
	})
	if err := c.take(ctx); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Capture) take(ctx context.Context) error {
	timeout := c.host.config.ElectionTimeout
	for attempt := 1; ; attempt++ {
		// This wakes the shards, waits for their quorums and takes the snapshots of the idle ones.
		_, err := c.round(ctx, quorumTimeouts*timeout)
		if err == nil {
			err = c.hold(ctx, timeout+holdPerShard*time.Duration(len(c.Shards)))
		} else if !errors.Is(err, shard.ErrNotFound) { // or else it may just have been removed
			return err
		}
		if err == nil || attempt == holdAttempts || !backoff.Sleep(ctx, backoff.Delay(attempt, timeout/8, 2*timeout)) {
			return err
		}
	}
}

func (c *Capture) hold(ctx context.Context, limit time.Duration) error {
	token, began, heartbeat := rand.Uint64(), time.Now(), c.host.heartbeat()
	holding, cancel := context.WithTimeout(ctx, limit)
	var renewing sync.WaitGroup
	defer func() {
		cancel()
		c.Held = time.Since(began)
		c.tellAll(context.WithoutCancel(ctx), stepRelease, token, heartbeat)
		renewing.Wait()
	}()
	c.tellAll(holding, stepHold, token, heartbeat/4)
	renewing.Go(func() {
		for backoff.Sleep(holding, 2*heartbeat) {
			c.tellAll(holding, stepHold, token, heartbeat)
		}
	})
	for {
		if moved, err := c.round(holding, limit); err != nil {
			return fmt.Errorf("the shards did not come to rest within %v: %w", limit, err)
		} else if !moved {
			return nil
		}
	}
}

// tellAll does not need every host to hear it.
func (c *Capture) tellAll(ctx context.Context, step, hold uint64, patience time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var calls sync.WaitGroup
	for _, id := range c.host.belonging() {
		if id == c.host.ID() || c.host.engine.Live(id) {
			calls.Go(func() { _, _ = c.host.mesh.Call(ctx, id, captureCall, encodeNumbers(c.token, step, hold)) })
		}
	}
	calls.Wait()
}

// round reads every shard, and takes a new snapshot of each that has moved since its last.
func (c *Capture) round(ctx context.Context, patience time.Duration) (moved bool, err error) {
	ids, err := c.options.Shards(ctx)
	if err != nil {
		return false, err
	}
	moved, c.Shards = !slices.Equal(ids, c.Shards), ids
	for some := range slices.Chunk(ids, capturedAtOnce) {
		ctx, cancel := context.WithTimeout(ctx, patience)
		stale, err := c.read(ctx, some)
		if err == nil && len(stale) > 0 {
			moved, err = true, c.snapshot(ctx, stale)
		}
		if cancel(); err != nil {
			return false, err
		}
	}
	return moved, nil
}

func (c *Capture) read(ctx context.Context, ids []shard.ID) (stale []shard.ID, _ error) {
	pending := make([]*Pending, len(ids))
	for i, id := range ids {
		pending[i] = c.host.Shard(id).SubmitRead(ctx, c.options.Query)
	}
	for i, p := range pending {
		answer, err := p.Wait()
		if refusedForRoom(err) {
			p, _ = c.host.Shard(ids[i]).do(ctx, codec.OpRead, c.options.Query, nil)
			answer, err = p.Wait()
		}
		if err != nil {
			return nil, err
		}
		if part := c.parts[ids[i]]; part == nil || part.holder == 0 || part.index != p.Index() {
			c.parts[ids[i]], stale = &capturedShard{index: p.Index(), answer: answer}, append(stale, ids[i])
		}
	}
	return stale, nil
}

// snapshot uses this host's replicas if they are up to date, and otherwise the leaders'.
func (c *Capture) snapshot(ctx context.Context, ids []shard.ID) error {
	var last error
	places := map[shard.HostID][]shard.ID{c.host.ID(): ids}
	err := c.host.poll(ctx, func() (bool, error) {
		for retried := false; ; retried = true {
			var calls errgroup.Group
			for at, some := range places {
				calls.Go(func() error { return c.snapshotAt(ctx, at, some) })
			}
			last = calls.Wait()
			if ids = slices.DeleteFunc(slices.Clone(ids), func(id shard.ID) bool { return c.parts[id].holder != 0 }); len(ids) == 0 {
				return true, nil
			}
			var err error
			if places, err = c.leadersOf(ctx, ids); err != nil || retried {
				return false, err
			}
		}
	})
	if err != nil {
		return fmt.Errorf("taking a snapshot of shard %d: %w", ids[0], cmp.Or(last, err))
	}
	return nil
}

func (c *Capture) snapshotAt(ctx context.Context, at shard.HostID, ids []shard.ID) error {
	call := rand.Uint64()
	numbers := []uint64{c.token, call}
	for _, id := range ids {
		numbers = append(numbers, uint64(id), c.parts[id].index)
	}
	kept, err := c.host.callWhileLive(ctx, at, snapshotsCall, encodeNumbers(numbers...))
	for i, id := range ids[:min(len(ids), len(kept))] {
		if kept[i] == 1 {
			c.parts[id].holder, c.parts[id].call = at, call
		}
	}
	return err
}

func (c *Capture) leadersOf(ctx context.Context, ids []shard.ID) (map[shard.HostID][]shard.ID, error) {
	var mu sync.Mutex
	var asking errgroup.Group
	asking.SetLimit(capturedAtOnce / 16)
	places := map[shard.HostID][]shard.ID{}
	for _, id := range ids {
		asking.Go(func() error {
			status, err := c.host.Shard(id).Status(ctx)
			mu.Lock()
			defer mu.Unlock()
			places[status.Host] = append(places[status.Host], id)
			return err
		})
	}
	return places, asking.Wait()
}

// Answer returns a shard's answer to the query, and the index of its snapshot.
func (c *Capture) Answer(id shard.ID) (answer []byte, index uint64) {
	if part := c.parts[id]; part != nil {
		return part.answer, part.index
	}
	return nil, 0
}

// Export writes a shard's snapshot as [Shard.Export] does. Each can be read once. If that fails, as
// when its host has died, only a new capture can give the shard at the same instant as the others.
func (c *Capture) Export(ctx context.Context, id shard.ID, w io.Writer) error {
	part, copies := c.parts[id], c.host.copies
	if part == nil {
		return fmt.Errorf("%w: the capture has no shard %d", shard.ErrNotFound, id)
	}
	if err := copies.begin(ctx, copies.exports, "exporting"); err != nil {
		return err
	}
	defer copies.exports.Release(1)
	sink := rand.Uint64()
	if _, err := copies.receive(ctx, part.holder, sendCapturedCall, encodeNumbers(c.token, uint64(id), part.call, sink), sink, w); err != nil {
		return fmt.Errorf("exporting shard %d: %w", id, err)
	}
	return nil
}

// Read is Export for a caller that wants the bytes which the state machine's snapshot wrote. They
// are checked only once use has read them to their end.
func (c *Capture) Read(ctx context.Context, id shard.ID, use func(io.Reader) error) error {
	from, to := io.Pipe()
	var exporting sync.WaitGroup
	defer exporting.Wait()
	defer from.Close()
	exporting.Go(func() { to.CloseWithError(c.Export(ctx, id, to)) })
	r, err := export.NewReader(from)
	if err != nil {
		return err
	}
	return use(r)
}

// Close lets go of the snapshots that have not been read.
func (c *Capture) Close() {
	c.stop()
	c.renewing.Wait()
	c.tellAll(context.Background(), stepClose, 0, c.host.config.ElectionTimeout)
}
