package directory

import (
	"context"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
)

// LoadNames gives a directory that is yet to be founded its records, and makes them this
// host's copy. It sets their versions, which come after the given one.
func (c *Client) LoadNames(ctx context.Context, records []*directorypb.Record, version, nextShard uint64) error {
	d := &machine{names: newTable()}
	d.names.version, d.names.floor, d.names.nextShard = version, version, nextShard
	for _, r := range records {
		d.add(r, r.State)
	}
	q := &directorypb.NamesQuery{}
	for page := d.names.changes(q); page != nil; page = d.names.changes(q) {
		if _, err := c.Write(ctx, &directorypb.Command{Kind: &directorypb.Command_Load{Load: page}}); err != nil {
			return err
		}
		q.Version, q.Floor = page.Version, version
	}
	c.Names.replace(d.names)
	return nil
}
