package commands

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"connectrpc.com/connect/v2"
	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	"github.com/rafthost/raft-host/internal/client/remote"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

func upgradeCommand() *cobra.Command {
	return cmdline.Family("upgrade", "Show the hosts' versions, and finish an upgrade", upgradeStatusCommand(), upgradeFinishCommand())
}

type upgradeReport struct {
	Level uint32        `json:"level"`
	Hosts []hostVersion `json:"hosts"`
}

type hostVersion struct {
	Name     string `json:"name"`
	Version  string `json:"version"`
	MaxLevel uint32 `json:"max_level"`
	MinLevel uint32 `json:"min_level"`
}

// versionOf fills in what a host of the first release does not say.
func versionOf(h *rafthostv1.Host) hostVersion {
	return hostVersion{h.GetName(), cmp.Or(h.GetVersion(), "unknown"), max(h.GetMaxLevel(), level.First), max(h.GetMinLevel(), level.First)}
}

// hostsWithLevels returns a list of hosts that has their levels, and the API address that
// gave it. A host of the first release knows none, so if seen is from one, the
// others are asked. If all are that old, it returns seen. The address is empty
// whenever the list is seen.
func (o operator) hostsWithLevels(ctx context.Context, seen *rafthostv1.ListHostsResponse) (*rafthostv1.ListHostsResponse, string) {
	if seen.GetLevel() != 0 {
		return seen, ""
	}
	addrs := slices.Clone(o.pool.Endpoints())
	for _, h := range seen.GetHosts() {
		if h.GetLive() && h.GetApiAddress() != "" && !slices.Contains(addrs, h.GetApiAddress()) {
			addrs = append(addrs, h.GetApiAddress())
		}
	}
	type answer struct {
		list *rafthostv1.ListHostsResponse
		addr string
	}
	ctx, cancel := context.WithTimeout(ctx, min(o.timeout, remote.FirstAttempt))
	defer cancel()
	answers := make(chan answer, len(addrs))
	for _, addr := range addrs {
		go func() {
			// A host that fails is as little use here as an old one.
			list, _ := rafthostv1connect.NewClusterServiceClient(o.pool.Client(addr)).ListHosts(ctx, &rafthostv1.ListHostsRequest{})
			answers <- answer{list, addr}
		}()
	}
	for range addrs {
		if a := <-answers; a.list.GetLevel() != 0 && a.list.GetClusterId() == seen.GetClusterId() {
			return a.list, a.addr
		}
	}
	return seen, ""
}

// versions reports on the hosts in seen, in the same order.
func (o operator) versions(ctx context.Context, seen *rafthostv1.ListHostsResponse) upgradeReport {
	known, _ := o.hostsWithLevels(ctx, seen)
	r := upgradeReport{Level: max(known.GetLevel(), level.First)}
	for _, h := range seen.GetHosts() {
		if i := slices.IndexFunc(known.GetHosts(), func(k *rafthostv1.Host) bool { return k.GetId() == h.GetId() }); i >= 0 {
			h = known.GetHosts()[i]
		}
		r.Hosts = append(r.Hosts, versionOf(h))
	}
	return r
}

// advice says what is left to do of an upgrade, if anything.
func (r upgradeReport) advice(program string) string {
	var highest uint32
	for _, h := range r.Hosts {
		highest = max(highest, h.MaxLevel)
	}
	var behind []string
	for _, h := range r.Hosts {
		if h.MaxLevel < highest {
			behind = append(behind, cmdline.Printable(h.Name))
		}
	}
	switch {
	case len(behind) > 0:
		return fmt.Sprintf("Versions are mixed: level %d waits for %s.", highest, strings.Join(behind, ", "))
	case highest > r.Level:
		return fmt.Sprintf("Every host supports level %d: '%s upgrade finish' raises the cluster to it, for good.", highest, program)
	case slices.ContainsFunc(r.Hosts, func(h hostVersion) bool { return h.Version != r.Hosts[0].Version }):
		return "Versions are mixed."
	}
	return ""
}

func (r upgradeReport) printLevel(w io.Writer, program string) {
	fmt.Fprintln(w, strings.TrimSpace(fmt.Sprintf("The cluster is at level %d. %s", r.Level, r.advice(program))))
}

func upgradeStatusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show the cluster's level, and what each host supports", Args: cobra.NoArgs}
	asJSON := cmdline.JSONFlag(cmd)
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		seen, err := ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
		if err != nil {
			return err
		}
		r := o.versions(ctx, seen)
		if *asJSON {
			return cmdline.PrintJSON(cmd, r)
		}
		r.printLevel(cmd.OutOrStdout(), o.program)
		fmt.Fprintln(cmd.OutOrStdout())
		var rows [][]string
		for _, h := range r.Hosts {
			rows = append(rows, []string{h.Name, h.Version, fmt.Sprint(h.MinLevel), fmt.Sprint(h.MaxLevel)})
		}
		return cmdline.PrintTable(cmd.OutOrStdout(), "HOST VERSION MIN-LEVEL MAX-LEVEL", rows)
	})
}

func upgradeFinishCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "finish",
		Short: "Raise the cluster's level, for good",
		Long: `Raise the cluster's level, for good, once every host runs the new release.

Afterwards the old release can neither open a host's directory nor join. The exit
status is 1 if a host is down or still old, and the message names it. The command
is safe to repeat.`,
		Args: cobra.NoArgs,
	}
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		seen, err := ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
		if err != nil {
			return err
		}
		switch known, addr := o.hostsWithLevels(ctx, seen); {
		case known.GetLevel() == 0:
			var all []string
			for _, h := range seen.GetHosts() {
				all = append(all, strconv.Quote(h.GetName()))
			}
			return fmt.Errorf("none of the hosts %s answers as a new release: %w", strings.Join(all, ", "), shard.ErrNeedsUpgrade)
		case addr != "":
			o.pool = o.pool.Only(addr)
		}
		// The host needs the time to find out which of the others do not answer.
		ctx, cancel := context.WithTimeout(ctx, o.timeout)
		defer cancel()
		res, err := remote.Call(ctx, o.pool, o.timeout/2, func(ctx context.Context, c *connect.Client) (*rafthostv1.FinishUpgradeResponse, error) {
			return rafthostv1connect.NewUpgradeServiceClient(c).FinishUpgrade(ctx, &rafthostv1.FinishUpgradeRequest{})
		})
		if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), "the cluster is at level", res.GetLevel())
		}
		return err
	})
}
