package api

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/internal/daemon/rights"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

const (
	// A stream starts so many watches at once, and reads the history or the keys of so many.
	maxStarting, maxReading = 32, 4
	// updatesBytes is where a response is cut, and updateBytes about what an update takes beside its events.
	updatesBytes, updateBytes = 256 << 10, 128
	// pollsPerTurn is how many batches a watch sends before the others get their turn.
	pollsPerTurn = 32
)

// A watchStream serves many watches from one goroutine, which owns its fields. An idle watch has
// no goroutine. While the client does not read, that one waits, and no events are fetched.
type watchStream struct {
	*kvService
	ctx    context.Context
	client *admission.Client
	stream rpc.WatchServiceWatchManyServerStream
	// inbox has what other goroutines want done.
	inbox   chan func()
	helpers sync.WaitGroup

	watches           map[uint64]*servedWatch
	starting, reading helperQueue
	response          pb.WatchManyResponse
	encoded           []byte
	events            []ops.Event
	// sent has the numbers of the response's updates, so that it holds the same events only once.
	sent map[eventRun]uint32
	err  error

	// mu guards woken, and the watches' flags of that name.
	mu     sync.Mutex
	woken  []*servedWatch
	signal runq.Signal
}

type servedWatch struct {
	id      uint64
	request ops.WatchRequest
	cost    int
	watch   *kv.Watch // nil until it has begun
	woken   bool
	// away is set while it is a helper's, or waits for one.
	away, ended bool
}

// An eventRun names the events of some keys in a part of a shard's history.
type eventRun struct {
	key             string
	exact, keysOnly bool
	first           feed.Position
	end             feed.Place
	more            bool
}

// A helperQueue has the watches that need a goroutine, because they must wait for a shard.
type helperQueue struct {
	waiting runq.FIFO[*servedWatch]
	free    int
}

func (s *kvService) WatchMany(ctx context.Context, stream rpc.WatchServiceWatchManyServerStream) error {
	meter, ok := ctx.Value(meterKey{}).(*meter)
	if !ok {
		return errUnmetered
	}
	meter.rest()
	if err := stream.Send(&pb.WatchManyResponse{}); err != nil {
		return err
	}
	request := ctx
	ctx, stop := s.whileAllowed(ctx, func() error { return rights.Role(admin.CallerOf(request), "watch", admin.Read) })
	ws := &watchStream{
		kvService: s, ctx: ctx, client: meter.client, stream: stream, inbox: make(chan func()), watches: map[uint64]*servedWatch{},
		starting: helperQueue{free: maxStarting}, reading: helperQueue{free: maxReading}, signal: runq.NewSignal(),
		sent: map[eventRun]uint32{},
	}
	ws.helpers.Go(func() { ws.receive(meter) })
	err := ws.run()
	stop()
	meter.stopReading()
	ws.close()
	return apiconv.Failure(err)
}

// receive leaves the watches running if the client only closes its side.
func (ws *watchStream) receive(meter *meter) {
	for {
		var req *pb.WatchManyRequest
		err := meter.awaitMessage()
		if err == nil {
			req, err = ws.stream.Receive()
		}
		if meter.reading.Stop(); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			ws.inbox <- func() { ws.err = err }
			return
		}
		ws.inbox <- func() { ws.take(req) }
		meter.rest()
	}
}

func (ws *watchStream) run() error {
	for ws.err == nil {
		select {
		case do := <-ws.inbox:
			do()
		case <-ws.signal:
		case <-ws.ctx.Done():
			return context.Cause(ws.ctx)
		}
		ws.mu.Lock()
		woken := ws.woken
		ws.woken = nil
		for _, w := range woken {
			w.woken = false
		}
		ws.mu.Unlock()
		for _, w := range woken {
			ws.poll(w)
		}
		ws.startHelpers(&ws.starting)
		ws.startHelpers(&ws.reading)
		ws.flush()
	}
	return ws.err
}

// close waits for the helpers, which hand back watches that must be closed.
func (ws *watchStream) close() {
	ws.err = errors.New("the stream has ended")
	go func() {
		ws.helpers.Wait()
		close(ws.inbox)
	}()
	for do := range ws.inbox {
		do()
	}
	for _, q := range []*helperQueue{&ws.starting, &ws.reading} {
		for _, w := range q.waiting.All() {
			if w.away = false; w.ended {
				ws.release(w)
			}
		}
	}
	for _, w := range ws.watches {
		ws.end(w)
	}
}

func (ws *watchStream) take(req *pb.WatchManyRequest) {
	for _, start := range req.GetStart() {
		w := &servedWatch{id: start.GetId(), request: apiconv.WatchFromProto(start.GetWatch()), away: true}
		switch w.cost = ws.watchCost(&w.request); {
		case ws.watches[w.id] != nil:
			ws.err = fmt.Errorf("%w: the stream already has a watch %d", ops.ErrInvalid, w.id)
		case !ws.client.Take(w.cost):
			ws.add(&pb.WatchManyResponse_Update{Id: w.id, Error: apiconv.ErrorToProto(admission.ErrNoMemory)})
		default:
			ws.watches[w.id] = w
			ws.starting.waiting.Push(w)
		}
	}
	for _, id := range req.GetCancel() {
		if w := ws.watches[id]; w != nil {
			ws.end(w)
		}
	}
}

func (ws *watchStream) end(w *servedWatch) {
	delete(ws.watches, w.id)
	if w.ended = true; !w.away {
		ws.release(w)
	}
}

func (ws *watchStream) release(w *servedWatch) {
	if ws.client.Give(w.cost); w.watch != nil {
		w.watch.Close()
	}
}

func (ws *watchStream) fail(w *servedWatch, err error) {
	ws.add(&pb.WatchManyResponse_Update{Id: w.id, Error: apiconv.ErrorToProto(err)})
	ws.end(w)
}

// wake may be called on any goroutine.
func (ws *watchStream) wake(w *servedWatch) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if !w.woken {
		if w.woken, ws.woken = true, append(ws.woken, w); len(ws.woken) == 1 {
			ws.signal.Notify()
		}
	}
}

func (ws *watchStream) poll(w *servedWatch) {
	for range pollsPerTurn {
		if w.away || w.ended || ws.err != nil {
			return
		}
		changes, ok, err := w.watch.Poll(ws.events)
		if err != nil {
			ws.fail(w, err)
		} else if ok {
			ws.addChanges(w, &changes)
			clear(changes.Events)
			ws.events = changes.Events
		} else if w.away = w.watch.Behind(); w.away {
			ws.reading.waiting.Push(w)
		} else {
			return
		}
	}
	ws.wake(w)
}

func (ws *watchStream) startHelpers(q *helperQueue) {
	for q.free > 0 && q.waiting.Len() > 0 {
		if w := q.waiting.Pop(); w.ended {
			ws.release(w)
		} else {
			q.free--
			ws.helpers.Go(func() { ws.help(q, w) })
		}
	}
	q.waiting.Shrink()
}

// help starts a watch, or fetches its next changes. It holds its place in q until they are taken.
func (ws *watchStream) help(q *helperQueue, w *servedWatch) {
	var cursor string
	var changes ops.Changes
	var err error
	if w.watch == nil {
		if w.watch, err = ws.startWatch(ws.ctx, w.request, func() { ws.wake(w) }); err == nil {
			cursor = w.watch.Cursor()
		}
	}
	fetches := err == nil && w.watch.Behind()
	if fetches {
		ctx, cancel := context.WithTimeout(ws.ctx, apiconv.DefaultTimeout)
		defer cancel()
		changes, err = w.watch.Next(ctx, nil)
	}
	if size := sizeOfChanges(&changes); ws.client.Take(size) {
		defer ws.client.Give(size)
	} else {
		changes, err = ops.Changes{}, admission.ErrNoMemory
	}
	ws.inbox <- func() {
		q.free++
		if w.away = false; w.ended {
			ws.release(w)
			return
		} else if err != nil {
			ws.fail(w, causeOr(ws.ctx, err))
			return
		}
		if cursor != "" {
			ws.add(&pb.WatchManyResponse_Update{Id: w.id, Cursor: cursor})
		}
		if fetches {
			ws.addChanges(w, &changes)
		}
		ws.wake(w)
	}
}

func (ws *watchStream) addChanges(w *servedWatch, changes *ops.Changes) {
	if err := mayWatch(ws.ctx, w.request.Key); err != nil {
		ws.fail(w, err)
		return
	}
	unsent, same := *changes, uint32(0)
	if n, r := len(changes.Events), &w.request; n > 1 && changes.Step.End.Shard != 0 {
		run := eventRun{string(r.Key), r.Exact, r.KeysOnly, changes.Events[0].Position, changes.Step.End, changes.Events[n-1].More}
		if same = ws.sent[run]; same != 0 {
			unsent.Events = nil
		} else {
			ws.sent[run] = uint32(len(ws.response.Updates) + 1)
		}
	}
	var update *pb.WatchManyResponse_Update
	ws.encoded, update = apiconv.ChangesToProto(ws.encoded, w.id, &unsent)
	update.SameEvents = same
	ws.add(update)
}

func (ws *watchStream) add(update *pb.WatchManyResponse_Update) {
	ws.response.Updates = append(ws.response.Updates, update)
	if len(ws.encoded)+updateBytes*len(ws.response.Updates) >= updatesBytes {
		ws.flush()
	}
}

func (ws *watchStream) flush() {
	if len(ws.response.Updates) > 0 && ws.err == nil {
		// The buffer and its copy are held for as long as the client does not read.
		held := 2 * cap(ws.encoded)
		ws.client.Memory.Add(held)
		if ws.err = rights.Role(admin.CallerOf(ws.ctx), "watch", admin.Read); ws.err == nil {
			ws.err = ws.stream.Send(&ws.response)
		}
		ws.client.Memory.Add(-held)
	}
	clear(ws.response.Updates)
	clear(ws.sent)
	if ws.response.Updates, ws.encoded = ws.response.Updates[:0], ws.encoded[:0]; cap(ws.encoded) > 2*updatesBytes {
		ws.encoded, ws.events = nil, nil
	}
}
