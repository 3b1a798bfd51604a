package commands

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/rafthost/raft-host/internal/client/cmdline"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func hostCommand() *cobra.Command {
	return cmdline.Family("host", "List, check, drain and remove hosts",
		hostListCommand(), hostCanStopCommand(), hostCredentialsCommand(), hostDrainCommand(), hostRemoveCommand())
}

type hostReport struct {
	Name     string `json:"name"`
	ID       string `json:"id"`
	Live     bool   `json:"live"`
	Draining bool   `json:"draining"`
	LowDisk  bool   `json:"low_disk"`
	Address  string `json:"address"`
	API      string `json:"api"`
	Zone     string `json:"zone"`
	Replicas int    `json:"replicas"`
	Leaders  int    `json:"leaders"`
	Version  string `json:"version"`
	MaxLevel uint32 `json:"max_level"`
}

// hosts lists the hosts, with their share of the given shards.
func (o operator) hosts(ctx context.Context, shards []shardReport) (res *rafthostv1.ListHostsResponse, hosts []hostReport, versions upgradeReport, err error) {
	if res, err = ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{}); err != nil {
		return nil, nil, versions, err
	}
	versions = o.versions(ctx, res)
	replicas, leaders := map[string]int{}, map[string]int{}
	for _, s := range shards {
		leaders[s.Leader]++
		for _, r := range s.Replicas {
			replicas[r.Host]++
		}
	}
	for i, h := range res.GetHosts() {
		hosts = append(hosts, hostReport{
			Name: h.GetName(), ID: h.GetId(), Live: h.GetLive(), Address: h.GetPeerAddress(), API: h.GetApiAddress(),
			Zone: h.GetZone(), Draining: h.GetDraining(), LowDisk: h.GetLowDisk(), Replicas: replicas[h.GetName()], Leaders: leaders[h.GetName()],
			Version: versions.Hosts[i].Version, MaxLevel: versions.Hosts[i].MaxLevel,
		})
	}
	return res, hosts, versions, nil
}

func printHosts(w io.Writer, hosts []hostReport) error {
	var rows [][]string
	for _, h := range hosts {
		state := "down"
		if h.Live {
			state = "up"
		}
		if h.Draining {
			state += ",draining"
		}
		if h.LowDisk {
			state += ",low-disk"
		}
		rows = append(rows, []string{h.Name, state, h.API, h.Address, fmt.Sprint(h.Replicas), fmt.Sprint(h.Leaders), h.Version, h.Zone})
	}
	return cmdline.PrintTable(w, "HOST STATE API PEER REPLICAS LEADERS VERSION ZONE", rows)
}

func hostListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "Show each host's state, addresses, load and version", Args: cobra.NoArgs}
	asJSON := cmdline.JSONFlag(cmd)
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		s, err := o.survey(ctx, nil)
		if err != nil {
			return err
		}
		_, hosts, _, err := o.hosts(ctx, s.shards)
		if err != nil {
			return err
		}
		if *asJSON {
			return cmdline.PrintJSON(cmd, map[string][]hostReport{"hosts": hosts})
		}
		return printHosts(cmd.OutOrStdout(), hosts)
	})
}

func hostDrainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain NAME",
		Short: "Move all of a host's replicas to other hosts",
		Long: `Move all of a host's replicas to other hosts, and give it no more.

The command waits until the host holds no replica, for as long as the copy takes
unless --timeout is given. The drain goes on without it.`,
		Args: cobra.ExactArgs(1),
	}
	cancel := cmd.Flags().Bool("cancel", false, "let the host take replicas again")
	noWait := cmd.Flags().Bool("no-wait", false, "return once the drain is recorded")
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		ctx, stop := o.longWork(ctx)
		defer stop()
		name, state := args[0], "holds no replica"
		_, err := ask(ctx, o, clusterAPI.DrainHost, &rafthostv1.DrainHostRequest{Host: name, Cancel: *cancel})
		switch err = o.explainTimeout(ctx, err); {
		case *cancel:
			state = "takes replicas again"
		case *noWait:
			state = "is draining"
		case err == nil:
			err = o.await(ctx, cmd.ErrOrStderr(), "on "+cmdline.Printable(name), func(s survey, hosts *rafthostv1.ListHostsResponse) ([]shardReport, error) {
				if slices.ContainsFunc(hosts.GetHosts(), func(h *rafthostv1.Host) bool { return h.GetName() == name && !h.GetDraining() }) {
					return nil, errors.New("the drain was cancelled")
				}
				if left := slices.DeleteFunc(append(s.shards, s.directory), func(s shardReport) bool { return !s.mayInclude(name) }); len(left) > 0 {
					return left, nil
				}
				return o.unlistedOn(ctx, name)
			})
		}
		if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), "host", cmdline.Printable(name), state)
		}
		return err
	})
}

// unlistedOn returns what keeps a drain from ending though no listing shows it: a split's
// child, or a replica that the host has yet to delete.
func (o operator) unlistedOn(ctx context.Context, host string) (left []shardReport, err error) {
	res, err := ask(ctx, o, clusterAPI.DrainHost, &rafthostv1.DrainHostRequest{Host: host, Check: true})
	for _, id := range res.GetShardsLeft() {
		left = append(left, shardReport{ID: id, Phase: phaseUnlisted})
	}
	return left, err
}

func hostRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "remove NAME",
		Short: "Bar a drained or dead host from the cluster for good",
		Long: `Bar a drained or dead host from the cluster for good.

Any replicas that a dead host had are made anew on others. Its data directory can
never rejoin, but an empty one can take its name.`,
		Args: cobra.ExactArgs(1),
	}
	return withOperator(cmd, func(ctx context.Context, o operator, args []string) error {
		_, err := ask(ctx, o, clusterAPI.RemoveHost, &rafthostv1.RemoveHostRequest{Host: args[0]})
		if err == nil {
			_, err = fmt.Fprintln(cmd.OutOrStdout(), "host", cmdline.Printable(args[0]), "is removed")
		}
		return o.explainTimeout(ctx, err)
	})
}
