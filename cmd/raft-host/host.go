package main

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func hostCommand() *cobra.Command {
	return family("host", "Show the cluster's hosts", hostListCommand())
}

type hostReport struct {
	Name     string `json:"name"`
	ID       string `json:"id"`
	Live     bool   `json:"live"`
	Address  string `json:"address"`
	API      string `json:"api"`
	Zone     string `json:"zone"`
	Replicas int    `json:"replicas"`
	Leaders  int    `json:"leaders"`
}

// hosts lists the hosts, with their share of the given shards.
func (o operator) hosts(ctx context.Context, shards []shardReport) (clusterID string, hosts []hostReport, err error) {
	res, err := ask(ctx, o, clusterAPI.ListHosts, &rafthostv1.ListHostsRequest{})
	replicas, leaders := map[string]int{}, map[string]int{}
	for _, s := range shards {
		leaders[s.Leader]++
		for _, r := range s.Replicas {
			replicas[r.Host]++
		}
	}
	for _, h := range res.GetHosts() {
		hosts = append(hosts, hostReport{
			Name: h.GetName(), ID: h.GetId(), Live: h.GetLive(), Address: h.GetPeerAddress(), API: h.GetApiAddress(),
			Zone: h.GetZone(), Replicas: replicas[h.GetName()], Leaders: leaders[h.GetName()],
		})
	}
	return res.GetClusterId(), hosts, err
}

func printHosts(w io.Writer, hosts []hostReport) error {
	var rows [][]string
	for _, h := range hosts {
		state := "down"
		if h.Live {
			state = "up"
		}
		rows = append(rows, []string{h.Name, state, h.API, h.Address, fmt.Sprint(h.Replicas), fmt.Sprint(h.Leaders), h.Zone})
	}
	return printTable(w, "HOST STATE API PEER REPLICAS LEADERS ZONE", rows)
}

func hostListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "Show each host's state, addresses and load", Args: cobra.NoArgs}
	asJSON := jsonFlag(cmd)
	return withOperator(cmd, func(ctx context.Context, o operator, _ []string) error {
		s, err := o.survey(ctx, nil)
		if err != nil {
			return err
		}
		_, hosts, err := o.hosts(ctx, s.shards)
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd, map[string][]hostReport{"hosts": hosts})
		}
		return printHosts(cmd.OutOrStdout(), hosts)
	})
}
