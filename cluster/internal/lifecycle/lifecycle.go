// Package lifecycle creates and deletes shards in a running cluster.
//
// Each takes three steps. The directory records the intention, the hosts make or remove
// the replicas, and the directory records that they have:
//
//	creating -> ready -> deleting -> forgotten
//	creating -> abandoned -> forgotten
//
// Every step can be repeated, and holds only if the record is still in the state that it
// starts from. So any host can finish what another began, and the controller does.
//
// No request goes to a shard before it is ready, so giving up on one until then loses
// nothing. A name is free again only once its shard can never commit, and an ID is never
// used twice. So a host that has an old ID for a name gets an error, and never old data.
package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/cluster/internal/controller"
	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/shard"
)

// MaxNames is how many named shards a cluster may have. It keeps a host's list of its
// replicas within the size of one call.
const MaxNames = 1_000_000

// Package cluster exports and describes these.
var (
	ErrNameTaken = errors.New("the name is taken")
	ErrRestoring = errors.New("the cluster holds only part of a backup: wait for its restore to end, or run that again")
	ErrNoName    = errors.New("no shard has the name")
)

type record = directorypb.Record

// A Manager is one host's part in creating and deleting shards. It is safe for concurrent use.
type Manager struct {
	*controller.Config
	directory *directory.Client
	monitor   *controller.Monitor

	mu sync.Mutex
	// chosen counts the replicas that this host has placed and the directory may not yet list.
	chosen map[shard.HostID]int
	// making has the shards that a [Maker] on this host is working on.
	making map[uint64]bool
}

// New returns a manager that already answers its peers.
func New(cfg *controller.Config, d *directory.Client, monitor *controller.Monitor) *Manager {
	m := &Manager{Config: cfg, directory: d, monitor: monitor, chosen: map[shard.HostID]int{}, making: map[uint64]bool{}}
	cfg.Host.Handle(callMaking, m.serveMaking)
	return m
}

// Ready waits until this host has a map, and refuses a cluster whose level is too low.
func (m *Manager) Ready(ctx context.Context) error {
	if _, err := m.directory.Await(ctx); err != nil {
		return err
	}
	if m.Host.Level() <= level.First {
		return fmt.Errorf("named shards and added key spaces need level 2: %w", shard.ErrNeedsUpgrade)
	}
	return nil
}

// Find returns the shard that has a name. It asks the directory only if this host knows of none.
func (m *Manager) Find(ctx context.Context, kind, name string) (shard.ID, error) {
	if id := m.directory.Names.ReadyID(kind, name); id != 0 {
		return id, nil
	}
	if err := m.Ready(ctx); err != nil {
		return 0, err
	}
	if err := m.directory.Sync(ctx); err != nil {
		return 0, err
	}
	switch r := m.directory.Names.ByName(kind, name); r.GetState() {
	case directory.Ready:
		return shard.ID(r.Id), nil
	case directory.Deleting:
		// Until it is removed, a host that has not heard of this can still use it.
		if err := m.remove(ctx, []*record{r}); err != nil {
			return 0, fmt.Errorf("%s %q is being deleted: %w: %s", kind, name, cmp.Or(ctx.Err(), shard.ErrClosed), err.Error())
		}
	default:
	}
	if directory.Restoring(m.directory.View().State) {
		return 0, fmt.Errorf("%s %q: %w", kind, name, ErrRestoring)
	}
	return 0, fmt.Errorf("%s %q: %w", kind, name, ErrNoName)
}

// Delete removes the shards that have the names, and frees the names.
func (m *Manager) Delete(ctx context.Context, kind string, names []string) error {
	if err := m.Ready(ctx); err != nil {
		return err
	}
	begun := false
	for batch := range slices.Chunk(names, directory.MaxBatch) {
		// A restore that begins after this check deletes every name itself.
		if err := m.directory.Sync(ctx); err != nil {
			return unknownIf(begun, err)
		} else if directory.Restoring(m.directory.View().State) {
			return unknownIf(begun, ErrRestoring)
		}
		doomed, err := m.directory.WriteRecords(ctx, &directorypb.Command{Kind: &directorypb.Command_Delete{Delete: &directorypb.Records{List: recordsOf(kind, batch)}}})
		if begun = begun || len(doomed) > 0; len(doomed) > 0 {
			err = m.remove(ctx, doomed)
		}
		if err != nil {
			return unknownIf(begun, err)
		}
	}
	m.publish(ctx)
	return nil
}

// remove ends the records, which are all in one state, of shards that are to be removed.
func (m *Manager) remove(ctx context.Context, records []*record) error {
	ids := make([]shard.ID, len(records))
	for i, r := range records {
		ids[i] = shard.ID(r.Id)
	}
	if err := m.Host.Remove(ctx, ids...); err != nil {
		return err
	}
	return m.directory.Transition(ctx, records, records[0].State, directory.Forgotten)
}

// Adopt gives a name to a shard that the directory does not know.
func (m *Manager) Adopt(ctx context.Context, kind, name string, id shard.ID) error {
	if err := m.Ready(ctx); err != nil {
		return err
	}
	status, err := m.Host.Shard(id).Status(ctx)
	if err != nil {
		return err
	} else if status.Kind != kind {
		return fmt.Errorf("shard %d is of kind %q, not %q", id, status.Kind, kind)
	}
	// If the members change meanwhile, the controller records where the shard ends up.
	now := &directorypb.Placement{Voters: directory.HostNumbers(status.Membership.Voters), Learners: directory.HostNumbers(status.Membership.Learners)}
	q := &directorypb.Reservation{List: []*record{{Id: uint64(id), Kind: kind, Name: name, Placement: now}}, Limit: MaxNames}
	for {
		if err := m.directory.Sync(ctx); err != nil {
			return err
		}
		switch holder, named := m.directory.Names.ByName(kind, name), m.directory.Names.ByID(id); {
		case named.GetState() == directory.Ready && named.Name == name:
			return nil
		case named.GetState() != directory.Forgotten || m.directory.Placement(id) != nil:
			return fmt.Errorf("%w: the cluster has shard %d already, as %s %q", shard.ErrIDTaken, id, kind, named.GetName())
		case directory.Restoring(m.directory.View().State):
			return ErrRestoring
		case holder != nil:
			return fmt.Errorf("%w: %s %q is shard %d", ErrNameTaken, kind, name, holder.Id)
		}
		if err := m.checkRoom(kind, 1); err != nil {
			return err
		}
		made, err := m.directory.WriteRecords(ctx, &directorypb.Command{Kind: &directorypb.Command_Adopt{Adopt: q}})
		if err != nil {
			return err
		} else if len(made) > 0 {
			m.publish(ctx)
			return nil
		}
	}
}

// checkRoom refuses new names that the directory would.
func (m *Manager) checkRoom(kind string, n int) error {
	if m.directory.View().Maps[kind] != nil {
		return fmt.Errorf("kind %q is a key space, so its shards cannot have names", kind)
	}
	if total := m.directory.Names.Len() + n; total > MaxNames {
		return fmt.Errorf("a cluster of %d named shards is %w: the limit is %d", total, shard.ErrTooLarge, MaxNames)
	}
	return nil
}

// publish has this host, and then the others, fetch what was just written.
func (m *Manager) publish(ctx context.Context) {
	if err := m.directory.Sync(ctx); err != nil {
		m.Log.Debug("A change of names is left to the next refresh", "error", err)
	}
	m.directory.Announce(ctx)
}

func recordsOf(kind string, names []string) []*record {
	records := make([]*record, len(names))
	for i, name := range names {
		records[i] = &record{Kind: kind, Name: name}
	}
	return records
}

func unknownIf(begun bool, err error) error {
	if !begun || errors.Is(err, shard.ErrOutcomeUnknown) {
		return err
	}
	return fmt.Errorf("%w: the work has begun, and the cluster may finish it: %w", shard.ErrOutcomeUnknown, err)
}
